"""Copies of a tensor closer to where it is used, and their layout."""

from __future__ import annotations

from ray_msched.errors import IllegalStep
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.index import Index
from ray_msched.ir.tensor import Previous
from ray_msched.schedule.primitives import checks
from ray_msched.schedule.region import bounds_guards
from ray_msched.schedule.state import Box, LoopOrder, Scope, Stage, State

_MAX_PADDING = 1024


def cache_unconverted(state: State, stage: Stage, *, source: int, scope: str) -> Stage:
    return cache_read(state, stage, source=source, scope=scope, widens=False)


def cache_read(state: State, stage: Stage, *, source: int, scope: str, widens: bool = True) -> Stage:
    checks.require_live(stage, "cache a read of")
    sources = stage.definition.sources
    if not 0 <= source < len(sources):
        names = ", ".join(f"{position} ({tensor.name})" for position, tensor in enumerate(sources))
        raise IllegalStep(f"{stage} has no source {source}. It reads: {names or 'nothing'}.")
    tensor = sources[source]
    if 0 in tensor.capacity:
        raise IllegalStep(f"cannot cache {tensor.name}: it is empty.")
    if isinstance(tensor, Previous):
        checks.require_unordered(stage, "cache the last step of")
    if tensor in state.writers:
        checks.require_whole(state.writers[tensor], "cache")
    memory = _scope(scope)
    copy, reader = stage.definition.reading_copy(tensor, widens=widens and memory is not Scope.SHARED)
    cache = state.add_stage(copy, copy.tensor.name, state.stages.index(stage))
    cache.scope = memory
    state.redefine(stage, reader)
    return cache


def cache_write(state: State, stage: Stage, *, scope: str) -> Stage:
    checks.require_whole(stage, "cache the writes of")
    checks.require_unordered(stage, "cache the writes of")
    stage.scope = _scope(scope)
    compute, copy = stage.definition.writing_copy()
    state.redefine(stage, compute)
    return state.add_stage(copy, f"{stage.name}_write", state.stages.index(stage) + 1)


def set_scope(state: State, stage: Stage, *, scope: str) -> None:
    checks.require_whole(stage, "set the scope of")
    stage.scope = _scope(scope)


def pad_storage(state: State, stage: Stage, elements: int) -> None:
    box = stage.storage
    if (
        not isinstance(box, Box)
        or not box.shape
        or box.folded is not None
        or not 0 <= elements <= _MAX_PADDING
    ):
        raise IllegalStep(
            f"cannot pad {stage} by {elements}: use compute_at on it first, and give 0 to {_MAX_PADDING}."
        )
    shape = (*box.shape[:-1], box.shape[-1] + elements)
    stage.storage = box._replace(shape=shape, padding=box.padding + elements)


def rewrite_layout(state: State, stage: Stage) -> None:
    """Store the stage in the order in which its consumer reads it, with loops to match."""
    action = "rewrite the layout of"
    checks.require_intermediate(state, stage, action)
    checks.require_plain_loops(stage, action)
    checks.require_unordered(stage, action)
    checks.require_movable(state, stage, action)
    if state.is_shared(stage):
        raise IllegalStep(f"cannot {action} {stage}: it is shared. Use pad_storage to spread it over banks.")
    consumers = state.consumers(stage)
    reads = consumers[0].definition.reads_of(stage.tensor)
    indices = reads[0].affine_indices
    if len(consumers) > 1 or len(reads) > 1 or indices is None or stage.is_reduction:
        raise IllegalStep(
            f"cannot {action} {stage}: it must be elementwise, and read by one stage at one affine index. "
            "Use cache_read to get such a stage."
        )
    consumer = consumers[0]
    axes = dict(zip(consumer.definition.all_axes, consumer.point, strict=True))
    point = [state.resolve(index.substitute(axes)) for index in indices]
    outer = state.outer_loops(stage)
    used = frozenset().union(*(index.domains for index in point))
    mirrors = {
        loop: IterDomain(loop.extent, loop.name)
        for loop in (state.outer_loops(consumer) + consumer.loops)[len(outer) :]
        if loop in used
    }
    mirrored = {loop: Index.of(mirror) for loop, mirror in mirrors.items()}
    known = used.union(outer)
    tails = [
        guard for guard in map(state.resolve, consumer.guards) if guard.domains <= known and not guard.sizes
    ]
    stage.point = tuple(index.substitute(mirrored) for index in point)
    guards = (
        *(guard.substitute(mirrored) for guard in tails),
        *bounds_guards(stage.point, stage.tensor.shape),
    )
    stage.guards = tuple(dict.fromkeys(guards))
    stage.storage = LoopOrder(tuple(mirrors.values()), tuple(mirrors))
    stage.is_transformed = True
    state.set_loops(stage, list(mirrors.values()))


def _scope(name: str) -> Scope:
    try:
        return Scope(name)
    except ValueError:
        raise IllegalStep(f"unknown scope {name!r}. Choose from: {', '.join(Scope)}.") from None
