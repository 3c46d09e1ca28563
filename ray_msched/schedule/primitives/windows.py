"""Sliding windows: a stage keeps the rows that the next iteration reads again, and computes only the new
ones.
"""

from __future__ import annotations

from ray_msched.errors import IllegalStep
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.index import Division, Index, piecewise
from ray_msched.ir.pieces import FAR, Piece
from ray_msched.schedule.primitives import checks
from ray_msched.schedule.state import Box, LoopKind, Scope, Stage, State


def slide(state: State, stage: Stage) -> None:
    loop, dim = _window(state, stage)
    box = stage.storage
    assert isinstance(box, Box)
    offset, rows = state.resolve(box.offsets[dim]), box.shape[dim]
    # A row is new if it lies beyond the last iteration's box, and in the first iteration all are.
    beyond = stage.point[dim] - offset.substitute({loop: Index.of(loop) - 1}) - rows
    is_first = piecewise(Index.of(loop), (Piece(-FAR, 0, 1), Piece(1, 0, 0)))
    stage.guards += (state.resolve(beyond) + is_first * rows,)
    stage.storage = box._replace(folded=dim)
    stage.is_transformed = True
    state.kinds[loop] = LoopKind.SLIDING


def can_slide(state: State, stage: Stage) -> bool:
    """Whether it is legal, and would save work."""
    try:
        return _new_share(state, stage, *_window(state, stage)) < 1
    except IllegalStep:
        return False


def computed_share(state: State, stage: Stage) -> float:
    """The share of its loops' iterations that a window leaves to do."""
    if not isinstance(stage.storage, Box) or stage.storage.folded is None:
        return 1.0
    return _new_share(state, stage, state.outer_loops(stage)[-1], stage.storage.folded)


def _new_share(state: State, stage: Stage, loop: IterDomain, dim: int) -> float:
    assert isinstance(stage.storage, Box)
    offset, rows = state.resolve(stage.storage.offsets[dim]), stage.storage.shape[dim]
    start, end = (offset.at(dict.fromkeys(offset.domains, 0) | {loop: at}) for at in (0, loop.extent - 1))
    return min((end - start + rows) / (rows * loop.extent), 1.0)


def _window(state: State, stage: Stage) -> tuple[IterDomain, int]:
    """The loop, and the one dimension along which it moves the stage's box."""
    loop, box = state.attach_map.loop_of(stage), stage.storage
    if loop is None or not isinstance(box, Box) or box.folded is not None or stage.scope is Scope.SHARED:
        raise IllegalStep(f"cannot slide {stage}: use compute_at on it first, and slide it once.")
    owner = state.owner(loop)
    checks.require_unordered(stage, "slide")
    checks.require_unordered(owner, f"slide {stage} under")
    if loop.is_reduction or state.kind(loop) not in (LoopKind.SERIAL, LoopKind.SLIDING):
        raise IllegalStep(f"cannot slide {stage} along {loop}: that must be a serial, spatial loop.")
    # Each iteration relies on the one before, so only the last ones may be skipped.
    guards = [guard for guard in map(state.resolve, owner.guards) if loop in guard.domains]
    if (
        owner.definition.guarded_term[0]
        or owner.definition.needed_where
        or not all(_only_grows(-guard, loop) for guard in guards)
    ):
        raise IllegalStep(f"cannot slide {stage} along {loop}: {owner} skips some of its iterations.")
    if any(state.kind(each) is LoopKind.SLIDING for each in stage.loops):
        raise IllegalStep(f"cannot slide {stage}: another stage slides along one of its own loops.")
    offsets = [state.resolve(offset) for offset in box.offsets]
    moving = [dim for dim, offset in enumerate(offsets) if loop in offset.domains]
    if len(moving) != 1 or not _only_grows(offsets[moving[0]], loop):
        raise IllegalStep(f"cannot slide {stage} along {loop}: its box must move forwards, in one dimension.")
    if box.padding and moving[0] == len(box.shape) - 1:
        raise IllegalStep(f"cannot slide {stage} along its padded rows: leave out pad_storage.")
    return loop, moving[0]


def _only_grows(index: Index, loop: IterDomain) -> bool:
    return all(
        scale > 0
        and (
            atom is loop
            or (isinstance(atom, Division) and not atom.remainder and _only_grows(atom.dividend, loop))
        )
        for atom, scale in index.terms.items()
        if loop in Index({atom: 1}).domains
    )
