"""The measurer's child process. It keeps the references, and forks itself for each trial.

It never loads a kernel. A crash, a hang, a stray write, a library and spinning threads all end with
the fork, so nothing is left for the next trial and nothing has to be computed again. A GPU's context takes
too long to make for each trial, so there one fork serves until a trial fails, which may have poisoned it.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import pickle
import resource
import signal
import sys
from collections import OrderedDict
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn

from ray_msched.errors import Error
from ray_msched.runtime.call import caller
from ray_msched.runtime.call.library import load_caller
from ray_msched.runtime.measure.cuda.trial import GpuTrials
from ray_msched.runtime.measure.measurement import Measurement
from ray_msched.runtime.measure.problem import Problem
from ray_msched.runtime.measure.trial import Fixture, Trial, run_trial

KEPT_BYTES = 2 << 30
KEPT_PROBLEMS = 128
_PR_SET_PDEATHSIG = 1


def main() -> None:
    connection, parent = Connection(int(sys.argv[1])), int(sys.argv[2])
    _die_with(parent)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if inherited as ignored, it would hide how trials end
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    fixtures: OrderedDict[str, Fixture] = OrderedDict()
    on_gpu = _GpuFork(fixtures)
    gc.freeze()  # a collection in a fork would copy every page that it visits
    while True:
        reply: object
        try:
            request = connection.recv()
        except (EOFError, OSError):
            return
        try:
            if isinstance(request, Problem):
                on_gpu.stop()  # it has only the problems that there were when it began
                reply = _keep(request, fixtures)
            else:
                fixtures.move_to_end(request.problem)
                is_gpu = request.artifact.program.target.kind == "cuda"
                reply = on_gpu.run(request) if is_gpu else _in_fork(request, fixtures[request.problem])
        except Error as error:
            reply = Error(str(error))
        except MemoryError:
            reply = Error("The reference for this workload does not fit in memory. Tune a smaller shape.")
        connection.send(reply)


def _die_with(parent: int) -> None:
    """Polls, because Linux's parent-death signal fires when the parent's starting thread ends."""

    def look(*_: object) -> None:
        if os.getppid() != parent:
            os.killpg(0, signal.SIGKILL)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, look)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, 0.25, 0.25)


def _keep(problem: Problem, fixtures: OrderedDict[str, Fixture]) -> set[str]:
    fixtures[problem.key] = Fixture(problem)
    while len(fixtures) > 1 and (
        len(fixtures) > KEPT_PROBLEMS or sum(fixture.bytes for fixture in fixtures.values()) > KEPT_BYTES
    ):
        fixtures.popitem(last=False)
    return set(fixtures)


def _in_fork(trial: Trial, fixture: Fixture) -> Measurement:
    load_caller(trial.artifact.caller)
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        _be_the_trial(trial, fixture, writer)
    os.close(writer)
    with open(reader, "rb") as pipe:
        report = pipe.read()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code == 0 and report:
        outcome = pickle.loads(report)
        if isinstance(outcome, Error):
            raise outcome
        return outcome[0] if trial.cold else fixture.yardstick.correct(trial.artifact, *outcome)
    return _cause_of_death(code, trial)


def _cause_of_death(code: int, trial: Trial) -> Measurement:
    if code == -signal.SIGALRM:
        return Measurement("timeout", error=f"One call of the kernel took more than {trial.timeout:.3g} s.")
    cause = f"{signal.Signals(-code).name} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
    return Measurement("crashed", error=f"The kernel ended its process with {cause}.")


def _be_the_trial(trial: Trial, fixture: Fixture, writer: int) -> NoReturn:
    try:
        _become_mortal()
        caller.forked.value = 0  # the keeper has no threads to lose
        outcome: tuple[Measurement, float | None] | Error
        try:
            outcome = run_trial(trial, fixture)
        except Error as error:
            outcome = Error(str(error))
        except Exception as error:  # out of memory, or the kernel damaged the interpreter's
            outcome = Measurement("crashed", error=f"{type(error).__name__}: {error}"), None
        with open(writer, "wb") as pipe:
            pickle.dump(outcome, pipe)
        os._exit(0)
    finally:
        os._exit(1)


def _become_mortal() -> None:
    """Makes a fork end at an alarm, and with the keeper."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class _GpuFork:
    def __init__(self, fixtures: OrderedDict[str, Fixture]) -> None:
        self._fixtures, self._child = fixtures, 0

    def run(self, trial: Trial) -> Measurement:
        if not self._child:
            self._connection, theirs = Pipe()
            self._child = os.fork()
            if not self._child:
                self._serve(theirs)
            theirs.close()
        try:
            self._connection.send(trial)
            outcome = self._connection.recv()
        except (EOFError, OSError):
            return _cause_of_death(self.stop(), trial)
        if isinstance(outcome, Error) or outcome.status != "ok":
            self.stop()
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    def stop(self) -> int:
        """Returns its exit code."""
        child, self._child = self._child, 0
        if not child:
            return 0
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)
        self._connection.close()
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def _serve(self, connection: Connection) -> NoReturn:
        try:
            _become_mortal()
            trial, trials = connection.recv(), GpuTrials()
            gc.freeze()
            while True:
                connection.send(trials.run(trial, self._fixtures[trial.problem]))
                trial = connection.recv()
        except Error as error:
            connection.send(Error(str(error)))
        except Exception as error:
            connection.send(Measurement("crashed", error=f"{type(error).__name__}: {error}"))
        finally:
            os._exit(1)
