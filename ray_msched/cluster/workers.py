"""The `Workers` protocol on Ray: tasks build and time, and actors breed."""

from __future__ import annotations

import functools
import itertools
import pickle
import secrets
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import cloudpickle
import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_msched.cluster.dead_end import leave_dead_end
from ray_msched.cluster.private import begin_run, end_run
from ray_msched.cluster.probe import probe, versions
from ray_msched.cluster.remote import Call, PopulationActor, Shared, timing, work
from ray_msched.cluster.shipping import pack
from ray_msched.errors import Error
from ray_msched.search.share import Share
from ray_msched.search.sharing import RemoteShare
from ray_msched.search.workers.nodes import Node
from ray_msched.search.workers.pool import NodeLost, WorkerLost
from ray_msched.search.workers.population import Breeder, Generation, Order, Population
from ray_msched.space import FeatureExtractor, TuneContext

Result = TypeVar("Result")

_LOOK_EVERY = 0.5  # seconds between asking Ray for its nodes
_PROBE_SECONDS = 60.0
_STRAGGLER_SECONDS = 15.0  # after the first probe answers; slower nodes join the run later
_CPUS_PER_ACTOR = 4
_INLINE_BYTES = 32 << 10
_INSTALL = "Install the same ray-msched on it as on the driver."
_NODE_ERRORS = (
    exceptions.NodeDiedError,
    exceptions.TaskUnschedulableError,
    exceptions.ActorUnschedulableError,
)


@dataclass(eq=False)
class _Host:
    node: str
    actor: Any
    is_alive: bool = True


class RayWorkers:
    def __init__(self, parts: Sequence[object] = (), owns: Callable[[str], bool] = lambda node: True) -> None:
        """A node that cannot load `parts` gets no work."""
        self._parts, self._owns = parts, owns
        self._requirements = versions(), [pack(part) for part in parts]
        self.unusable: dict[str, str] = {}
        """Why a node's probe failed, by the node's name."""
        self._run = f"ray-msched-{secrets.token_hex(8)}"
        self._numbers = itertools.count()
        self._probes: dict[str, tuple[str, Future[Node]]] = {}
        self._names: dict[str, str] = {}
        self._alive: list[str] = []
        self._lost: set[str] = set()
        self._machines: dict[str, Node] = {}
        self._nodes: list[Node] = []
        self._looked = -_LOOK_EVERY
        self._tasks: dict[Future[Any], ray.ObjectRef] = {}
        self._hosts: dict[tuple[str, int], _Host] = {}
        self._requests: dict[str, Future[int]] = {}
        self._placed = itertools.count()
        self._pinned = functools.cache(_pinned)  # Ray takes long to check a task's options
        begin_run(self._run)

    def nodes(self) -> list[Node]:
        if time.monotonic() - self._looked >= _LOOK_EVERY:
            self._look()
        if len(self._machines) != len(self._alive) or self._lost.intersection(self._alive):
            self._list_nodes(self._alive)
        return self._nodes

    def wait_for_probes(self) -> None:
        self._look()
        probes = [future for _, future in self._probes.values()]
        futures.wait(probes, _PROBE_SECONDS, futures.FIRST_COMPLETED)
        futures.wait(probes, _STRAGGLER_SECONDS)
        self._look()

    def share(self, part: Any) -> Shared:
        payload = pack(part)
        return Shared(
            self._run, next(self._numbers), payload if len(payload) < _INLINE_BYTES else ray.put(payload)
        )

    def submit(self, node: Node, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        task = self._pinned(work, node.id, 1, function)
        return self._task(task.remote(Call(function, arguments).packed()), node.id)

    def submit_timing(self, node: Node, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        packed = Call(function, arguments).packed()
        if node.host is None:
            return self._task(
                self._pinned(timing, node.id, 1, function).remote(self._run, packed, None), node.id
            )
        machine = self._machines.get(node.host, node)
        task = self._pinned(timing, node.host, 0, function, machine.gpu_slots if _is_mixed(machine) else 1)
        return self._task(task.remote(self._run, packed, node.target.key), node.host)

    def ask_for_node(self, kind: str) -> None:
        """Keeps a task waiting that only a new node can run: an autoscaler sees no demand in pinned ones."""
        if kind not in self._requests or self._requests[kind].done():
            elsewhere = {"ray.io/node-id": f"!in({','.join(self._probes)})"} if self._probes else {}
            task = work.options(
                name="more_nodes", num_cpus=1, num_gpus=int(kind == "cuda"), label_selector=elsewhere
            )
            self._requests[kind] = self._task(task.remote(Call(int).packed()), "")

    def cancel(self, future: Future[Any]) -> None:
        if (reference := self._tasks.get(future)) is not None:
            ray.cancel(reference, force=True)

    def population(self, context: TuneContext, extractor: FeatureExtractor) -> Population:
        return _RayPopulation(self, self.share(Breeder(context, extractor)))

    def population_limit(self) -> int:
        return max(len(self._places()), 1)

    def divide(self, machines: Sequence[Sequence[str]]) -> list[RemoteShare]:
        owners = {id: number for number, own in enumerate(machines) for id in own}
        return [_RayShare(self._parts, owners, number, own[0]) for number, own in enumerate(machines)]

    def close(self) -> None:
        for future in list(self._tasks):
            self.cancel(future)
        for host in self._hosts.values():
            ray.kill(host.actor)
        end_run(self._run)

    def _look(self) -> None:
        self._looked = time.monotonic()
        listed = [entry for entry in ray.nodes() if entry["Alive"] and entry["Resources"].get("CPU", 0) >= 1]
        for entry in sorted(listed, key=lambda entry: entry["NodeID"]):  # so that all drivers agree on names
            id, name = entry["NodeID"], entry["NodeManagerHostname"]
            if id not in self._names:
                self._names[id] = f"{name}-{id[:6]}" if name in self._names.values() else name
        listed = [entry for entry in listed if self._owns(entry["NodeID"])]
        for entry in listed:
            id, name = entry["NodeID"], self._names[entry["NodeID"]]
            if id not in self._probes:
                cpus, gpus = (int(entry["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
                call = Call(probe, (id, name, cpus, gpus, *self._requirements))
                self._probes[id] = (
                    name,
                    self._task(self._pinned(work, id, 0, probe).remote(call.packed()), id),
                )
        self._list_nodes([entry["NodeID"] for entry in listed])

    def _list_nodes(self, ids: list[str]) -> None:
        self._alive = [id for id in ids if id not in self._lost]
        self._machines = {id: node for id in self._alive if (node := self._probed(id))}
        machines = list(self._machines.values())
        self._nodes = machines + [
            gpu for each in machines for gpu in each.gpu_nodes(one_of_each=_is_mixed(each))
        ]

    def _probed(self, id: str) -> Node | None:
        if id not in self._probes or not self._probes[id][1].done():
            return None
        name, answer = self._probes[id]
        if (error := answer.exception()) is None:
            return answer.result()
        if isinstance(error, WorkerLost):
            del self._probes[id]  # the next look tries again
        elif name not in self.unusable:
            why = str(error).strip().splitlines()[-1]
            self.unusable[name] = why if isinstance(error, Error) else f"{why}. {_INSTALL}"
            warnings.warn(f"The node {name} gets no work. {self.unusable[name]}", stacklevel=1)
        return None

    def _task(self, reference: ray.ObjectRef, node: str) -> Future[Any]:
        future = _future_of(reference, functools.partial(self._note_loss, node))
        self._tasks[future] = reference
        future.add_done_callback(self._tasks.pop)
        return future

    def _note_loss(self, node: str, loss: WorkerLost) -> None:
        if isinstance(loss, NodeLost):
            self._lost.add(node)

    def _places(self) -> list[tuple[str, int]]:
        return [
            (node.id, place) for node in self.nodes() for place in range(-(-node.slots // _CPUS_PER_ACTOR))
        ]

    def _next_host(self) -> _Host:
        """Actors start when first needed, and populations are dealt to them in turn."""
        places = self._places() or [(ray.get_runtime_context().get_node_id(), 0)]
        place = places[next(self._placed) % len(places)]
        if place not in self._hosts or not self._hosts[place].is_alive:
            if place in self._hosts:
                ray.kill(self._hosts[place].actor)  # it may only have been unreachable
            # Ray ignores a soft affinity for an actor with no resources, and picks any node.
            near = NodeAffinitySchedulingStrategy(place[0], soft=False)
            self._hosts[place] = _Host(place[0], PopulationActor.options(scheduling_strategy=near).remote())  # type: ignore[attr-defined]
        return self._hosts[place]


class _RayPopulation:
    def __init__(self, workers: RayWorkers, breeder: Shared) -> None:
        self._workers, self._breeder = workers, breeder
        self._host = workers._next_host()

    def breed(self, order: Order) -> Future[Generation]:
        if not self._host.is_alive:
            self._host = self._workers._next_host()
        host = self._host

        def on_loss(loss: WorkerLost) -> None:
            host.is_alive = False
            self._workers._note_loss(host.node, loss)

        call = Call(Breeder.breed, (self._breeder, order))
        return _future_of(host.actor.breed.remote(call.packed()), on_loss)


@ray.remote(num_cpus=0)
class _ShareActor:
    def __init__(self, parts: bytes, owners: dict[str, int], number: int) -> None:
        leave_dead_end()
        count = len(set(owners.values()))
        workers = RayWorkers(pickle.loads(parts), lambda id: owners.get(id, int(id, 16) % count) == number)
        workers.wait_for_probes()
        self._share = Share(workers)

    def call(self, packed: bytes) -> bytes:
        method, arguments = pickle.loads(packed)
        return cloudpickle.dumps(method(self._share, *arguments))


class _RayShare:
    def __init__(self, parts: Sequence[object], owners: dict[str, int], number: int, node: str) -> None:
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        actor = _ShareActor.options(max_concurrency=4, scheduling_strategy=there)  # type: ignore[attr-defined]
        self._actor = actor.remote(pack(parts), owners, number)

    def call(self, method: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return _future_of(self._actor.call.remote(pack((method, arguments))), lambda loss: None)

    def close(self) -> None:
        futures.wait([self.call(Share.close)], _STRAGGLER_SECONDS)
        ray.kill(self._actor)


def _is_mixed(machine: Node) -> bool:
    """Ray cannot be asked for one model of GPU, so on such a machine a timing takes them all."""
    return len({gpu.target.key for gpu in machine.devices}) > 1 or machine.gpu_slots > len(machine.devices)


def _pinned(task: Any, node: str, cpus: int, function: Callable[..., Any], gpus: int = 0) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return task.options(name=function.__name__, num_cpus=cpus, num_gpus=gpus, scheduling_strategy=strategy)


def _future_of(reference: ray.ObjectRef, on_loss: Callable[[WorkerLost], None]) -> Future[Any]:
    """A future that raises what the work raised, or `WorkerLost`, but none of Ray's errors."""
    future: Future[Any] = Future()

    def settle(done: Future[Any]) -> None:
        error = done.exception()
        if error is None:
            try:
                future.set_result(pickle.loads(done.result()))
            except Exception as unreadable:
                future.set_exception(Error(f"A worker's result cannot be read here: {unreadable!r}"))
        elif isinstance(error, exceptions.RayTaskError):
            error.cause.add_note(f"On a Ray worker: {error}")
            future.set_exception(error.cause)
        else:
            kind = NodeLost if isinstance(error, _NODE_ERRORS) else WorkerLost
            loss = kind(str(error).strip().partition("\n")[0])
            on_loss(loss)
            future.set_exception(loss)

    reference.future().add_done_callback(settle)
    return future
