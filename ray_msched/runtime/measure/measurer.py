"""Checking and timing candidates in a process that can be killed."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import statistics
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, Self

from ray_msched.errors import Error
from ray_msched.ir.bands import Point, describe
from ray_msched.runtime.call.library import require_runnable
from ray_msched.runtime.measure.lock import device_lock, timing_lock
from ray_msched.runtime.measure.measurement import Measurement
from ray_msched.runtime.measure.problem import Problem
from ray_msched.runtime.measure.trial import Trial
from ray_msched.runtime.measure.verify import require_signature
from ray_msched.runtime.toolchain.build import Artifact
from ray_msched.target import Gpu

_ROUNDS = 5
_SLOW_ROUNDS, _SLOW_SECONDS = 3, 0.02
_SLOWEST_FLOPS = 1e8


class Measurer:
    """Owns a keeper process (see keeper.py) and takes the device lock for it.

    A candidate's failure is a Measurement. Error means that this machine cannot measure it at all.
    With `gpu`, one of `probe_gpus()`, it measures CUDA kernels there.
    """

    def __init__(self, gpu: Gpu | None = None) -> None:
        self._gpu = gpu
        self._keeper: _Keeper | None = None
        self._turn = threading.RLock()

    def __enter__(self) -> Self:
        self._keeper = self._keeper or _Keeper(self._gpu)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        keeper, self._keeper = self._keeper, None
        if keeper:
            keeper.stop()

    def prepare(self, problem: Problem) -> None:
        """Draw the inputs and compute the reference, unless they are loaded already."""
        for _, fixed in problem.sized_cases:
            self._ask(fixed, None)

    def measure(
        self,
        problem: Problem,
        artifact: Artifact,
        *,
        best_seconds: float | None = None,
        timeout: float | None = None,
        cache: str = "warm",
    ) -> Measurement:
        """Check, then time. `timeout` bounds one call; the default follows the best time or the FLOPs."""
        require_signature(artifact, problem.dag)
        flops = statistics.geometric_mean([fixed.dag.flop_count or 1 for _, fixed in problem.sized_cases])
        found = []
        for point, fixed in problem.sized_cases:
            best = best_seconds and best_seconds * (max(fixed.dag.flop_count / flops, 1) if point else 1)
            found.append(
                (point, self._ask(fixed, _trial(fixed, artifact.at(point), "sample", cache, timeout, best)))
            )
            if found[-1][1].status != "ok":
                break
        return _over_sizes(found)

    def compare(
        self, problem: Problem, artifacts: Sequence[Artifact], *, cache: str = "warm"
    ) -> list[Measurement]:
        """Check every element, then time in alternating rounds, each with fresh memory and threads."""
        for artifact in artifacts:
            require_signature(artifact, problem.dag)
        points = [point for point, _ in problem.sized_cases]
        rows = [
            self._compare(fixed, [each.at(point) for each in artifacts], cache)
            for point, fixed in problem.sized_cases
        ]
        faults = self._faults_at_edges(problem, artifacts)
        return [
            faults.get(number) or _over_sizes(list(zip(points, timings, strict=True)))
            for number, timings in enumerate(zip(*rows, strict=True))
        ]

    def _faults_at_edges(self, problem: Problem, artifacts: Sequence[Artifact]) -> dict[int, Measurement]:
        """One size at a time, so that its reference is computed once."""
        checks = [(n, *case) for n, each in enumerate(artifacts) for case in problem.edge_cases(each.program)]
        faults: dict[int, Measurement] = {}
        for number, point, fixed in sorted(checks, key=lambda check: list(check[1].values())):
            trial = replace(
                _trial(fixed, artifacts[number].at(point), "whole", "warm", None, None), is_timed=False
            )
            if number not in faults and (result := self._ask(fixed, trial)).status != "ok":
                faults[number] = _over_sizes([(point, result)])
        return faults

    def _compare(self, problem: Problem, artifacts: Sequence[Artifact], cache: str) -> list[Measurement]:
        trials = [_trial(problem, artifact, "whole", cache, None, None) for artifact in artifacts]
        rounds = [[self._ask(problem, trial)] for trial in trials]
        is_slow = any((first.seconds or 0) > _SLOW_SECONDS for (first,) in rounds)
        order = list(range(len(trials)))
        for _ in range(1, _SLOW_ROUNDS if is_slow else _ROUNDS):
            order.reverse()
            for i in order:
                if rounds[i][-1].status == "ok":
                    rounds[i].append(self._ask(problem, replace(trials[i], check=None)))
        return [_combined(measurements) for measurements in rounds]

    def _ask(self, problem: Problem, trial: Trial | None) -> Any:
        if trial and (trial.artifact.program.target.kind == "cuda") != bool(self._gpu):
            raise Error("A Measurer measures CUDA kernels if it is given a GPU, and only then.")
        with self._turn:
            for _ in range(2):
                keeper = self._keeper = self._keeper or _Keeper(self._gpu)
                try:
                    return keeper.ask(problem, trial)
                except Error:
                    raise
                except (EOFError, OSError):  # it was killed from outside, which is no fault of a candidate
                    if self._keeper is not keeper:
                        raise Error("The measurer was closed during a measurement.") from None
                    self.close()
                except BaseException:  # Ctrl-C: its reply would be taken for the next one's
                    self.close()
                    raise
        raise Error(
            f"The measuring process ended twice while working on {problem.dag.name}. "
            "It may have run out of memory: free some, or tune a smaller shape."
        )


class _Keeper:
    def __init__(self, gpu: Gpu | None) -> None:
        self._gpu = gpu
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.setblocking(True)
            start = "from ray_msched.runtime.measure.keeper import main; main()"
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", start, str(theirs.fileno()), str(os.getpid())],
                env=_keeper_environment() | ({"CUDA_VISIBLE_DEVICES": gpu.uuid} if gpu else {}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        ours.setblocking(True)
        self._connection = Connection(ours.detach())
        self._loaded: set[str] = set()
        self.stop = weakref.finalize(self, _kill, process, os.getpid())

    def ask(self, problem: Problem, trial: Trial | None) -> Any:
        if problem.key not in self._loaded:
            with device_lock().shared():
                self._loaded = self._exchange(problem)
        if trial is None:
            return None
        # A GPU's trial compares its outputs on the processor, where another run may be timing.
        with timing_lock(self._gpu).exclusive(), device_lock().shared():
            return self._exchange(trial)

    def _exchange(self, request: object) -> Any:
        self._connection.send(request)
        reply = self._connection.recv()
        if isinstance(reply, Error):
            raise reply
        return reply


def _keeper_environment() -> dict[str, str]:
    """Ray and batch schedulers set OpenMP's variables, and records must not depend on who started a run."""
    return {
        name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_", "KMP_"))
    } | {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
        "PYTHONWARNINGS": "ignore::DeprecationWarning",
        # A pool of threads would not survive the forks. Kernels ask for their threads by number.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }


def _kill(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _trial(
    problem: Problem, artifact: Artifact, check: str, cache: str, timeout: float | None, best: float | None
) -> Trial:
    if cache not in ("warm", "cold"):
        raise Error(f"cache must be 'warm' or 'cold', not {cache!r}.")
    if timeout is not None and not timeout > 0:
        raise Error(f"timeout must be a positive number of seconds, not {timeout!r}.")
    require_runnable(artifact)
    patient = 10 + problem.dag.flop_count / _SLOWEST_FLOPS
    limit = timeout or (2 + 20 * best if best else patient)
    return Trial(problem.key, artifact, min(limit, 1e6), check, cache == "cold", best)


def _combined(rounds: list[Measurement]) -> Measurement:
    if rounds[-1].status != "ok":
        return rounds[-1]
    seconds = statistics.median(each.seconds for each in rounds if each.seconds is not None)
    return Measurement("ok", seconds, calls=sum(each.calls for each in rounds))


def _over_sizes(found: Sequence[tuple[Point, Measurement]]) -> Measurement:
    for point, each in found:
        if not point:
            return each
        if each.status != "ok":
            return replace(each, error=f"At {describe(point)}: {each.error}")
    by_size = {describe(point): each.seconds or 0.0 for point, each in found}
    calls, is_rough = sum(each.calls for _, each in found), any(each.stopped_early for _, each in found)
    return Measurement("ok", statistics.geometric_mean(by_size.values()), None, calls, is_rough, by_size)
