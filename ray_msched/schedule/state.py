"""A schedule's state: stages, the graph of their iteration domains, and the attach map.

Primitives keep one invariant, which lowering relies on: all consumers of an attached stage run
inside the loop that it is attached to, and what it computes there covers what they read.
"""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ray_msched.errors import IllegalStep
from ray_msched.ir.dag import ComputeDAG
from ray_msched.ir.domain import IterDomain, Merge, Split
from ray_msched.ir.index import ZERO, Atom, Division, Index
from ray_msched.ir.tensor import Tensor
from ray_msched.schedule.attach_map import AttachMap
from ray_msched.schedule.definition import Definition

PREFETCH = "prefetch"  # the one annotation that lowering reads


class LoopKind(StrEnum):
    SERIAL = "serial"
    PARALLEL = "parallel"
    VECTORIZED = "vectorized"
    UNROLLED = "unrolled"
    SLIDING = "sliding"  # serial, with a stage under it that keeps rows from one iteration to the next
    # For a GPU. A processor runs these as it does a serial loop.
    BLOCK = "block"
    THREAD = "thread"
    VTHREAD = "vthread"
    PIPELINED = "pipelined"
    TENSORIZED = "tensorized"


BOUND_KINDS = (LoopKind.BLOCK, LoopKind.THREAD)
THREAD_KINDS = (LoopKind.THREAD, LoopKind.VTHREAD)


class Scope(StrEnum):
    """The fastest memory that a buffer may use. One that does not fit there takes the next."""

    REGISTER = "register"
    STACK = "stack"
    SHARED = "shared"  # one copy for all the threads of a block, which fill it together
    GLOBAL = "global"


class Box(NamedTuple):
    """Storage that is a row-major box of the tensor, starting at `offsets`.

    Along `folded`, it is a ring: an element keeps its place as the box moves on.
    The last `padding` elements of each row are part of `shape`, but are never computed.
    """

    offsets: tuple[Index, ...]
    shape: tuple[int, ...]
    folded: int | None = None
    padding: int = 0


class LoopOrder(NamedTuple):
    """Storage with one cell per iteration of the writer's loops, which the one reader's loops mirror."""

    writer: tuple[IterDomain, ...]
    reader: tuple[IterDomain, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(loop.extent for loop in self.writer)


class Stage:
    """One store and the loops around it.

    `point` gives each axis of the definition as an index over iteration domains, and the store runs
    where every index in `guards` is at least zero. `storage` is None for the whole tensor.
    """

    __slots__ = (
        "annotations",
        "definition",
        "guards",
        "init_loop",
        "is_inlined",
        "is_transformed",
        "loops",
        "mixes_elements",
        "name",
        "point",
        "scope",
        "storage",
    )

    def __init__(self, definition: Definition, name: str) -> None:
        self.name = name
        self.definition = definition
        self.loops = list(definition.all_axes)
        self.point = definition.axis_indices
        if scattered := definition.scattered_axis:
            self.loops.remove(scattered)
            self.point = tuple(index.substitute({scattered: ZERO}) for index in self.point)
        self.guards = definition.size_guards
        self.storage: Box | LoopOrder | None = None
        self.scope = Scope.REGISTER
        self.init_loop: IterDomain | None = None
        self.annotations: dict[str, int | str] = {}
        self.is_inlined = False
        self.is_transformed = False
        self.mixes_elements = False  # a scan whose step must be finished for all before any goes on

    @property
    def tensor(self) -> Tensor:
        return self.definition.tensor

    @property
    def is_reduction(self) -> bool:
        return self.definition.combiner is not None

    @property
    def storage_shape(self) -> tuple[int, ...]:
        return self.definition.tensor.capacity if self.storage is None else self.storage.shape

    def __repr__(self) -> str:
        return self.name


_DEFINITIONS: WeakKeyDictionary[ComputeDAG, tuple[Definition, ...]] = WeakKeyDictionary()


def _definitions(dag: ComputeDAG) -> tuple[Definition, ...]:
    """The stages that have something to do: not empty, and needed by one that is not."""
    if dag not in _DEFINITIONS:
        needed, kept = set(dag.results), []
        for tensor in reversed(dag.stages):
            if tensor in needed and 0 not in tensor.capacity:
                kept.append(Definition.of(tensor))
                needed.update(kept[-1].sources)
                _tell_apart(kept[-1].all_axes)
        _DEFINITIONS[dag] = tuple(reversed(kept))
    return _DEFINITIONS[dag]


def _tell_apart(axes: tuple[IterDomain, ...]) -> None:
    """Loops are printed and fingerprinted by name, and unnamed axes all have the same one."""
    names: set[str] = set()
    for axis in axes:
        while axis.name in names:
            axis.name += "'"
        names.add(axis.name)


class State:
    """Read it freely; change it only through a Schedule, so that the trace records the change."""

    def __init__(self, dag: ComputeDAG) -> None:
        self.dag = dag
        self.variant: str | None = None
        """The rewrites that made `dag` from the schedule's own, if any did."""
        self.stages: list[Stage] = []  # producers first
        self.created: list[Stage] = []  # only ever appended to, so that traces can number stages
        self.writers: dict[Tensor, Stage] = {}
        self.readers: dict[Tensor, list[Stage]] = {}
        self.owners: dict[IterDomain, Stage] = {}  # of the domains that are loops now
        self.uses: dict[IterDomain, Split | Merge] = {}  # of the domains that no longer are
        self.merges: dict[IterDomain, Merge] = {}
        self.kinds: dict[IterDomain, LoopKind] = {}
        self.depths: dict[IterDomain, int] = {}  # of the pipelined loops
        self.attach_map = AttachMap()
        for definition in _definitions(dag):
            self.add_stage(definition, definition.tensor.name, len(self.stages))

    def add_stage(self, definition: Definition, name: str, position: int) -> Stage:
        stage = Stage(definition, name)
        self.stages.insert(position, stage)
        self.created.append(stage)
        self._connect(stage)
        for loop in stage.loops:
            self.owners[loop] = stage
        return stage

    def remove_stage(self, stage: Stage) -> None:
        self.stages.remove(stage)
        self._disconnect(stage)
        self.attach_map.attach(stage, None)
        self.set_loops(stage, [])
        stage.is_inlined = True

    def redefine(self, stage: Stage, definition: Definition) -> None:
        self._disconnect(stage)
        stage.definition = definition
        self._connect(stage)

    def _connect(self, stage: Stage) -> None:
        self.writers[stage.definition.tensor] = stage
        for source in stage.definition.sources:
            self.readers.setdefault(source, []).append(stage)

    def _disconnect(self, stage: Stage) -> None:
        del self.writers[stage.definition.tensor]
        for source in stage.definition.sources:
            self.readers[source].remove(stage)

    def set_loops(self, stage: Stage, loops: list[IterDomain]) -> None:
        owners = self.owners
        for loop in stage.loops:
            if owners.get(loop) is stage:
                del owners[loop]
        for loop in loops:
            owners[loop] = stage
        stage.loops = loops

    def owner(self, loop: IterDomain) -> Stage:
        try:
            return self.owners[loop]
        except KeyError:
            raise IllegalStep(
                f"{loop} is no longer a loop: it was split, fused or replaced. "
                "Use the loops that that step returned, or call get_loops again."
            ) from None

    def kind(self, loop: IterDomain) -> LoopKind:
        return self.kinds.get(loop, LoopKind.SERIAL)

    def consumers(self, stage: Stage) -> list[Stage]:
        return self.readers.get(stage.definition.tensor, [])

    def producers(self, stage: Stage) -> list[Stage]:
        return [self.writers[source] for source in stage.definition.sources if source in self.writers]

    def is_output(self, stage: Stage) -> bool:
        return stage.definition.tensor in self.dag.results

    def is_shared(self, stage: Stage) -> bool:
        """At the root, a stage is in global memory whatever its scope."""
        return stage.scope is Scope.SHARED and self.attach_map.loop_of(stage) is not None

    def outer_loops(self, stage: Stage) -> list[IterDomain]:
        """The loops of other stages that a stage runs inside, outermost first."""
        loop = self.attach_map.loop_of(stage)
        return [] if loop is None else self.loops_through(loop)

    def loops_through(self, loop: IterDomain) -> list[IterDomain]:
        """The loops from the root of the nest down to `loop`, inclusive."""
        owner = self.owner(loop)
        return self.outer_loops(owner) + owner.loops[: owner.loops.index(loop) + 1]

    def root_of(self, stage: Stage) -> Stage:
        while (loop := self.attach_map.loop_of(stage)) is not None:
            stage = self.owners[loop]
        return stage

    def unfused(self, loop: IterDomain) -> list[IterDomain]:
        """The domains that were fused into a loop, outermost first; just the loop if none were."""
        merge = self.merges.get(loop)
        return [loop] if merge is None else [*self.unfused(merge.outer), *self.unfused(merge.inner)]

    def resolve(self, index: Index) -> Index:
        """The same index over the domains that are loops now."""
        terms: dict[Atom, int] = {}
        divided: list[tuple[Index, int]] = []
        pending = list(index.terms.items())[::-1]
        while pending:
            atom, scale = pending.pop()
            if not isinstance(atom, IterDomain):
                divided.append((atom.of(self.resolve(atom.operand)), scale))
            elif (use := self.uses.get(atom)) is None:
                if atom.extent > 1:
                    terms[atom] = terms.get(atom, 0) + scale
            elif isinstance(use, Split):
                pending += (use.inner, scale), (use.outer, scale * use.inner.extent)
            else:
                pending.append((Division(Index({use.whole: 1}), use.inner.extent, atom is use.inner), scale))
        linear = Index(terms, index.constant)
        return Index.combine([(linear, 1), *divided]) if divided or 0 in terms.values() else linear

    def resolved_point(self, stage: Stage) -> dict[IterDomain, Index]:
        """Each axis of the stage's definition as an index over loops."""
        return {
            axis: self.resolve(index)
            for axis, index in zip(stage.definition.all_axes, stage.point, strict=True)
        }

    def constant_stages(self) -> set[Stage]:
        """The stages that follow from constant inputs alone, and so can be computed ahead of a call."""
        known = {tensor for tensor in self.dag.inputs if tensor.constant}
        found: set[Stage] = set()
        for stage in self.stages if known else ():
            sources = stage.definition.sources
            if (
                sources
                and known.issuperset(sources)
                and not (self.is_output(stage) or stage.definition.has_sizes)
            ):
                known.add(stage.tensor)
                found.add(stage)
        return found
