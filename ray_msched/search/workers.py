"""Where work is done: the protocol that Ray implements, and its form inside this process."""

from __future__ import annotations

import socket
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from ray_msched.errors import Error
from ray_msched.runtime import find_compiler
from ray_msched.search.gpus import list_gpus
from ray_msched.search.population import Breeder, Generation, Order, Population
from ray_msched.space import FeatureExtractor, TuneContext
from ray_msched.target import Target, available_cpus, probe_cpu
from ray_msched.target.isa import instruction_set

Result = TypeVar("Result")


class WorkerLost(Exception):
    """The process that was doing some work died. The work may have killed it."""


class NodeLost(WorkerLost):
    """The whole machine went away, so the work is not to blame."""


@dataclass(frozen=True)
class Node:
    """A machine that builds and times."""

    id: str
    name: str
    target: Target
    slots: int
    """How many builds it runs at once."""
    compiler_problem: str | None = None
    compiler: str | None = None
    gpus: tuple[str, ...] = ()

    @classmethod
    def here(cls, id: str = "local", name: str | None = None, slots: int | None = None) -> Node:
        target, compiler, problem = probe_cpu(), None, None
        try:
            compiler = find_compiler(target).version
        except Error as error:
            problem = str(error)
        name, slots = name or socket.gethostname(), slots or available_cpus()
        return cls(id, name, target, slots, problem, compiler, list_gpus())

    def can_build(self, target: Target) -> bool:
        return self.compiler_problem is None and self.target.architecture == target.architecture

    def can_time(self, target: Target) -> bool:
        own = self.target
        has_instructions = instruction_set(own.isa).includes(instruction_set(target.isa))
        return own.model == target.model and has_instructions and own.threads >= target.threads


def timing_nodes(nodes: Sequence[Node], target: Target) -> list[Node]:
    """The nodes whose own target this is or, if there are none, the same processors with more to give."""
    exact = [node for node in nodes if node.target.key == target.key]
    return exact or [node for node in nodes if node.can_time(target)]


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
        self._node = Node.here()
        self._pool = ThreadPoolExecutor(self._node.slots + 1, "ray-msched")
        self._shared: list[Any] = []
        self._timing: Future[Any] | None = None

    def nodes(self) -> list[Node]:
        return [self._node]

    def share(self, part: Any) -> Any:
        self._shared.append(part)
        return part

    def submit(self, node: Node, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        return self._pool.submit(function, *arguments)

    def submit_timing(self, node: Node, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        self._timing = self.submit(node, function, *arguments)
        return self._timing

    def cancel(self, future: Future[Any]) -> None:
        future.cancel()

    def population(self, context: TuneContext, extractor: FeatureExtractor) -> Population:
        return _LocalPopulation(self._pool, Breeder(context, extractor))

    def population_limit(self) -> int:
        return 1

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        if self._timing is not None and not self._timing.done():
            close_parts(self._shared)  # ends a measurement that hangs
        self._pool.shutdown()
        close_parts(self._shared)


@dataclass(frozen=True)
class _LocalPopulation:
    pool: ThreadPoolExecutor
    breeder: Breeder

    def breed(self, order: Order) -> Future[Generation]:
        return self.pool.submit(self.breeder.breed, order)


def close_parts(parts: Sequence[Any]) -> None:
    for part in parts:
        if hasattr(part, "close"):
            part.close()
