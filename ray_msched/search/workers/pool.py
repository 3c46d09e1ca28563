"""Where work is done: the protocol that Ray implements, and its form inside this process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from ray_msched.search.workers.gpus import call_on
from ray_msched.search.workers.nodes import Node
from ray_msched.search.workers.population import Breeder, Generation, Order, Population
from ray_msched.space import FeatureExtractor, TuneContext

Result = TypeVar("Result")


class WorkerLost(Exception):
    """The process that was doing some work died. The work may have killed it."""


class NodeLost(WorkerLost):
    """The whole machine went away, so the work is not to blame."""


class Workers(Protocol):
    """No method waits for work to finish. Futures may raise `WorkerLost`."""

    def nodes(self) -> Sequence[Node]:
        """Those that are alive and probed."""

    def share(self, part: Any) -> Any:
        """A handle that `submit` turns back into `part`, of which each process keeps one copy."""

    def submit(self, node: Node, function: Callable[..., Result], *arguments: Any) -> Future[Result]: ...

    def submit_timing(self, node: Node, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """As `submit`, but a node's calls all run in one process. Submit one at a time to a node."""

    def cancel(self, future: Future[Any]) -> None: ...

    def population(self, context: TuneContext, extractor: FeatureExtractor) -> Population: ...

    def population_limit(self) -> int:
        """How many populations can usefully breed at once."""

    def close(self) -> None:
        """Also closes each shared part that has a `close` method."""


class LocalWorkers:
    """Threads of this process. Compilers and kernels still run in processes of their own."""

    def __init__(self) -> None:
        here = Node.here()
        self._nodes = [here, *here.gpu_nodes(one_of_each=True)]
        self._pool = ThreadPoolExecutor(here.slots + len(self._nodes), "ray-msched")
        self._shared: list[Any] = []
        self._timings: dict[str, Future[Any]] = {}

    def nodes(self) -> list[Node]:
        return self._nodes

    def share(self, part: Any) -> Any:
        self._shared.append(part)
        return part

    def submit(self, node: Node, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        return self._pool.submit(function, *arguments)

    def submit_timing(self, node: Node, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        gpu = node.devices[0] if node.host else None
        self._timings[node.id] = self.submit(node, call_on, gpu, function, *arguments)
        return self._timings[node.id]

    def cancel(self, future: Future[Any]) -> None:
        future.cancel()

    def population(self, context: TuneContext, extractor: FeatureExtractor) -> Population:
        return _LocalPopulation(self._pool, Breeder(context, extractor))

    def population_limit(self) -> int:
        return 1

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        if not all(timing.done() for timing in self._timings.values()):
            close_parts(self._shared)  # ends a measurement that hangs
        self._pool.shutdown()
        close_parts(self._shared)


@dataclass(frozen=True)
class _LocalPopulation:
    pool: ThreadPoolExecutor
    breeder: Breeder

    def breed(self, order: Order) -> Future[Generation]:
        return self.pool.submit(self.breeder.breed, order)


def ask_for_node(workers: Workers, kind: str) -> None:
    """Of workers that can grow, as an autoscaling cluster's can."""
    if hasattr(workers, "ask_for_node"):
        workers.ask_for_node(kind)


def close_parts(parts: Sequence[Any]) -> None:
    for part in parts:
        if hasattr(part, "close"):
            part.close()
