"""What runs in Ray's workers: thin tasks and one actor, around code that knows nothing of Ray."""

from __future__ import annotations

import functools
import pickle
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle
import ray

from ray_msched.cluster.dead_end import leave_dead_end
from ray_msched.cluster.private import is_running
from ray_msched.cluster.timer import Timer, ask_timer
from ray_msched.errors import Error
from ray_msched.search.workers.gpus import call_on
from ray_msched.search.workers.pool import close_parts
from ray_msched.target import probe_gpus

_loaded: dict[str, dict[object, Any]] = {}  # by run, then by part


@dataclass(frozen=True)
class Shared:
    """An object of which each worker keeps one copy, until its run's key leaves Ray's store."""

    run: str
    number: int
    payload: bytes | ray.ObjectRef

    def load(self) -> Any:
        parts = _parts_of(self.run)
        if self.number not in parts:
            try:
                payload = self.payload if isinstance(self.payload, bytes) else ray.get(self.payload)
                parts[self.number] = pickle.loads(payload)
            except ImportError as error:
                raise Error(f"A worker cannot load your code: {error}. Install that on every node.") from None
        return parts[self.number]


def _parts_of(run: str) -> dict[object, Any]:
    if run not in _loaded:
        _loaded[run] = {}
        threading.Thread(target=_unload_after, args=(run,), daemon=True).start()
    return _loaded[run]


def _unload_after(run: str) -> None:
    """A Ray that outlives the run keeps its workers, but should not keep their measuring processes."""
    with suppress(Exception):  # a store that cannot be reached ends the run too
        while is_running(run):
            time.sleep(0.5)
    close_parts(list(_loaded.pop(run).values()))


@dataclass(frozen=True)
class Call:
    """Travels as bytes, and so does its result, because Ray's serialiser is slow for the driver."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()

    def __call__(self) -> bytes:
        arguments = (each.load() if isinstance(each, Shared) else each for each in self.arguments)
        return cloudpickle.dumps(self.function(*arguments))

    def packed(self) -> bytes | Call:
        """Only Ray can serialise a reference into its store."""
        payloads = [each.payload for each in self.arguments if isinstance(each, Shared)]
        return pickle.dumps(self) if all(isinstance(payload, bytes) for payload in payloads) else self


def _unpacked(call: bytes | Call) -> Call:
    leave_dead_end()
    return pickle.loads(call) if isinstance(call, bytes) else call


# Ray does not retry these: the dispatcher does, and can tell a lost node from a bad candidate.
@ray.remote(max_retries=0)
def work(packed: bytes | Call) -> bytes:
    return _unpacked(packed)()


# By default, a task that had a GPU would take its worker down, and the loaded reference with it.
@ray.remote(max_retries=0, max_calls=0)
def timing(run: str, packed: bytes | Call, gpu_key: str | None) -> bytes:
    """With `gpu_key`, it runs on the GPU of that target among those that Ray has granted."""
    gpu = next(gpu for gpu in probe_gpus() if gpu.target.key == gpu_key) if gpu_key else None
    call, parts = functools.partial(call_on, gpu, _unpacked(packed)), _parts_of(run)
    device = gpu.uuid if gpu else "cpu"
    if device not in parts:
        if answer := ask_timer(run, device, call):
            return answer[0]
        parts[device] = Timer(run, device)
    return call()


@ray.remote(num_cpus=0)
class PopulationActor:
    """Keeps the populations of any number of tasks."""

    def breed(self, packed: bytes | Call) -> bytes:
        return _unpacked(packed)()
