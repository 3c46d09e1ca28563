"""What runs in Ray's workers: thin tasks and one actor, around code that knows nothing of Ray."""

from __future__ import annotations

import pickle
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.experimental import internal_kv

from ray_msched.cluster.timer import Timer, ask_timer
from ray_msched.errors import Error
from ray_msched.search.population import Breeder, Generation, Order
from ray_msched.search.workers import close_parts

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
        while internal_kv._internal_kv_exists(run):
            time.sleep(0.5)
    close_parts(list(_loaded.pop(run).values()))


@dataclass(frozen=True)
class Call:
    """One object, because Ray serialises each argument apart and slowly."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()

    def __call__(self) -> Any:
        return self.function(*(each.load() if isinstance(each, Shared) else each for each in self.arguments))


# Ray does not retry these: the dispatcher does, and can tell a lost node from a bad candidate.
@ray.remote(max_retries=0)
def work(call: Call) -> Any:
    return call()


@ray.remote(max_retries=0)
def timing(run: str, call: Call) -> Any:
    parts = _parts_of(run)
    if Timer not in parts:
        if answer := ask_timer(run, call):
            return answer[0]
        parts[Timer] = Timer(run)
    return call()


@ray.remote(num_cpus=0)
class PopulationActor:
    """Keeps the populations of any number of tasks."""

    def breed(self, breeder: Shared, order: Order) -> Generation:
        loaded: Breeder = breeder.load()
        return loaded.breed(order)
