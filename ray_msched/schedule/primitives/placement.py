"""Where a stage is computed: under a consumer's loop, under its producer's, or inline."""

from __future__ import annotations

from enum import IntEnum

from ray_msched.errors import IllegalStep
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.index import Index
from ray_msched.schedule.primitives import checks
from ray_msched.schedule.region import bounds_guards, region_read
from ray_msched.schedule.state import BOUND_KINDS, LoopKind, LoopOrder, Scope, Stage, State

_MAX_INLINED_NODES = 20_000
_MAX_NESTED_STAGES = 24  # lowering recurses through them


class Location(IntEnum):
    """The places for a stage that are not a loop."""

    INLINE = -2
    ROOT = -1


def compute_at(state: State, stage: Stage, loop: IterDomain | Location) -> None:
    if loop is Location.INLINE:
        return compute_inline(state, stage)
    if isinstance(loop, Location):
        return checks.require_whole(stage, "leave at the root")
    require_placeable(state, stage)
    if state.kind(loop) is LoopKind.VECTORIZED:
        raise IllegalStep(f"cannot compute {stage} under {loop}: that loop is vectorised.")
    owner = state.owner(loop)
    if len({state.owner(outer) for outer in state.loops_through(loop)}) >= _MAX_NESTED_STAGES:
        raise IllegalStep(
            f"cannot compute {stage} under {loop}: stages nest at most {_MAX_NESTED_STAGES} deep. "
            "Choose a loop further out."
        )
    for consumer in state.consumers(stage):
        if consumer is not owner and loop not in state.outer_loops(consumer):
            raise IllegalStep(
                f"cannot compute {stage} under {loop} of {owner}: its consumer {consumer} runs outside "
                "that loop. Place the consumer there first, or choose a loop around all consumers."
            )
        if consumer is not owner and stage.scope is not Scope.SHARED:
            _require_same_thread(state, stage, consumer, owner)
    return place(state, stage, loop)


def place(state: State, stage: Stage, loop: IterDomain) -> None:
    definition = stage.definition
    box = region_read(state, stage, loop)
    loops = [
        IterDomain(extent, axis.name, is_ordered=axis.is_ordered)
        for axis, extent in zip(definition.axes, box.shape, strict=True)
    ]
    point = tuple(offset + Index.of(local) for offset, local in zip(box.offsets, loops, strict=True))
    state.set_loops(stage, [*loops, *definition.reduce_axes])
    state.attach_map.attach(stage, loop)
    stage.point = point + definition.axis_indices[len(point) :]
    steps = (
        guard for guard in definition.size_guards if not guard.domains.isdisjoint(definition.reduce_axes)
    )
    stage.guards = (*bounds_guards(point, stage.tensor.shape), *steps)
    stage.storage = box


def _require_same_thread(state: State, stage: Stage, reader: Stage, owner: Stage) -> None:
    """A shared stage deals the threads out afresh, so it cannot read what each kept for itself."""
    while reader is not owner:
        if reader.scope is Scope.SHARED:
            raise IllegalStep(
                f"cannot compute {stage} outside the shared stage {reader}, which reads it. "
                f"Give {stage} the shared scope too, or place it under one of that stage's loops."
            )
        reader = state.owner(state.outer_loops(reader)[-1])


def require_placeable(state: State, stage: Stage) -> None:
    checks.require_intermediate(state, stage, "move")
    if not stage.tensor.previous or stage.scope is Scope.SHARED:
        checks.require_unordered(stage, "move")
    if stage.storage is not None and any(loop.is_ordered for loop in state.outer_loops(stage)):
        raise IllegalStep(f"cannot move {stage}: it may be a part of a scan's step.")
    checks.require_plain_loops(stage, "move")
    checks.require_movable(state, stage, "move")


def reverse_compute_at(state: State, stage: Stage, loop: IterDomain) -> None:
    """The consumer takes over the producer's outer loops, and mirrors its inner spatial ones.

    The result is the producer attached to the consumer, so there is one kind of attachment only.
    """
    producer = state.owner(loop)
    positions = _matching_axes(state, stage, producer, "move")
    cut = producer.loops.index(loop) + 1
    outer, inner = producer.loops[:cut], producer.loops[cut:]
    if any(each.is_reduction or each is producer.init_loop for each in outer):
        raise IllegalStep(
            f"cannot compute {stage} under {loop}: {producer} is not finished there. "
            "Choose a loop outside its initialisation and its reduction loops."
        )
    if state.kind(loop) is LoopKind.VECTORIZED:
        raise IllegalStep(f"cannot compute {stage} under {loop}: that loop is vectorised.")
    if producer.scope is Scope.SHARED or any(state.kinds.get(each) in BOUND_KINDS for each in inner):
        raise IllegalStep(
            f"cannot compute {stage} under {loop}: no one thread has all that {producer} computes there. "
            f"Choose a loop inside the bound ones, or use compute_at on {producer}."
        )

    mirrors = {each: IterDomain(each.extent, each.name) for each in inner if not each.is_reduction}
    mirrored = {each: Index.of(mirror) for each, mirror in mirrors.items()}
    point = tuple(state.resolve(index).substitute(mirrored) for index in _permuted(producer, positions))
    guards = [state.resolve(guard) for guard in producer.guards]
    state.set_loops(producer, inner)
    state.set_loops(stage, [*outer, *mirrors.values()])
    for each, mirror in mirrors.items():
        if each in state.kinds and each not in state.depths:
            state.kinds[mirror] = state.kinds[each]
    state.attach_map.attach(producer, loop)
    stage.point = point
    stage.guards = tuple(
        guard.substitute(mirrored) for guard in guards if not any(d.is_reduction for d in guard.domains)
    )
    producer.storage = LoopOrder(tuple(mirrors), tuple(mirrors.values()))
    stage.is_transformed = producer.is_transformed = True


def compute_inline(state: State, stage: Stage) -> None:
    require_inlinable(state, stage)
    for consumer in list(state.consumers(stage)):
        state.redefine(consumer, consumer.definition.inlining(stage.definition))
    state.remove_stage(stage)


def require_inlinable(state: State, stage: Stage) -> None:
    checks.require_intermediate(state, stage, "inline")
    checks.require_whole(stage, "inline")
    checks.require_unordered(stage, "inline")
    checks.require_movable(state, stage, "inline")
    if stage.is_reduction:
        raise IllegalStep(f"cannot inline {stage}: it is a reduction. Use compute_at.")
    for consumer in state.consumers(stage):
        _require_absorbable(stage, consumer)


def _require_absorbable(stage: Stage, consumer: Stage) -> None:
    reads = consumer.definition.reads_of(stage.tensor)
    if any(access.affine_indices is None for access in reads):
        raise IllegalStep(
            f"cannot inline {stage}: {consumer} reads it at an index that must be checked as it runs."
        )
    # An index is checked while it reads a tensor; without a read it would pass for one that was proved.
    if not stage.definition.sources and stage.tensor in consumer.definition.index_sources:
        raise IllegalStep(
            f"cannot inline {stage}: {consumer} uses it in an index, which must be checked as it runs. "
            "Use compute_at."
        )
    if len(reads) * len(stage.definition.nodes) + len(consumer.definition.nodes) > _MAX_INLINED_NODES:
        raise IllegalStep(f"cannot inline {stage}: {consumer} would exceed {_MAX_INLINED_NODES} nodes.")


def reverse_compute_inline(state: State, stage: Stage) -> None:
    """The consumer absorbs its only computed producer, and takes over that one's loops."""
    checks.require_live(stage, "inline")
    producers = state.producers(stage)
    if len(producers) != 1 or producers[0].is_reduction:
        raise IllegalStep(
            f"cannot inline {stage} into its producer: it needs exactly one, and not a reduction, "
            f"but has {producers}. Use reverse_compute_at."
        )
    producer = producers[0]
    positions = _matching_axes(state, stage, producer, "inline")
    _require_absorbable(producer, stage)
    state.redefine(stage, stage.definition.inlining(producer.definition))
    stage.point, stage.guards = _permuted(producer, positions), producer.guards
    stage.is_transformed = producer.is_transformed or stage.is_transformed
    state.set_loops(stage, list(producer.loops))
    state.remove_stage(producer)


def _permuted(producer: Stage, positions: tuple[int | None, ...]) -> tuple[Index, ...]:
    return tuple(Index.of(0) if position is None else producer.point[position] for position in positions)


def _matching_axes(state: State, stage: Stage, producer: Stage, action: str) -> tuple[int | None, ...]:
    checks.require_whole(stage, action)
    checks.require_unordered(stage, action)
    checks.require_unordered(producer, f"fuse {stage} with")
    checks.require_plain_loops(stage, action)
    checks.require_movable(state, stage, action)
    checks.require_intermediate(state, producer, f"fuse {stage} with")
    checks.require_whole(producer, f"fuse {stage} with")
    if state.consumers(producer) != [stage]:
        raise IllegalStep(
            f"cannot fuse {stage} with {producer}: it must be the only consumer, "
            f"but those are {state.consumers(producer)}. Use compute_at on {producer} instead."
        )
    positions = stage.definition.elementwise_positions(producer.tensor)
    if positions is None:
        raise IllegalStep(
            f"cannot fuse {stage} with {producer}: it does not read it element for element. "
            f"Use compute_at on {producer} instead."
        )
    return positions
