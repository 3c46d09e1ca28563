"""Packing: storing an operand in the order in which the innermost loops read it."""

from __future__ import annotations

from contextlib import suppress
from math import prod

from ray_msched.errors import IllegalStep
from ray_msched.ir.index import flatten
from ray_msched.schedule import Schedule, StageRef
from ray_msched.schedule.state import PREFETCH, LoopKind, Stage
from ray_msched.space import notes
from ray_msched.space.patterns import Pattern, loop_refs, volume

_MAX_GROWTH = 2  # a constant read through a sliding window would be stored many times over


class RewriteLayout:
    """Packs the copies that tiling offered, and the constant operands of vectorised reductions.

    Constants are packed at the root, so `with_constants` does it once, ahead of all calls.
    """

    def apply(self, sch: Schedule) -> bool:
        for stage in list(sch.state.stages):
            if stage.annotations.pop(notes.IN_PARTS, None) and sch.state.attach_map.loop_of(stage) is None:
                return False
            if stage.annotations.pop(notes.PACK, None):
                with suppress(IllegalStep):  # its own producer has been placed; it stays a plain copy
                    _pack(sch, sch.get_stage(stage))
            elif stage.is_reduction and any(tensor.constant for tensor in sch.dag.inputs):
                _pack_constants(sch, stage)
        return True


def _pack(sch: Schedule, ref: StageRef) -> None:
    sch.rewrite_layout(ref)
    stage = sch.get(ref)
    if len(stage.loops) > 2:
        # Reading the source in order matters more than writing the panel in order.
        offset = flatten(stage.point, stage.tensor.capacity).terms
        order = sorted(stage.loops[:-1], key=lambda loop: -abs(offset.get(loop, 0)))
        if order != stage.loops[:-1]:
            refs = loop_refs(sch, ref)
            sch.reorder(*(refs[loop] for loop in order))


def _pack_constants(sch: Schedule, stage: Stage) -> None:
    state = sch.state
    constants = state.constant_stages()
    if stage in constants or state.kind(stage.loops[-1]) is not LoopKind.VECTORIZED:
        return
    loops = state.outer_loops(stage) + stage.loops
    for read in Pattern(state, stage).reads:
        accesses = stage.definition.reads_of(read.tensor)
        is_constant = read.tensor.constant or state.writers.get(read.tensor) in constants
        cells = volume([loop for loop in loops if read.moves_with(loop)])
        is_plain = len(accesses) == 1 and accesses[0].affine_indices is not None
        if is_constant and is_plain and 1 < cells <= _MAX_GROWTH * prod(read.tensor.capacity):
            widens = (
                stage.annotations.get(notes.WIDEN)
                or stage.definition.working_type(read.tensor) == read.tensor.dtype
            )
            cache = (sch.cache_read if widens else sch.cache_unconverted)(
                sch.get_stage(stage), read.tensor, "global"
            )
            _pack(sch, cache)
            sch.annotate(cache, 1, key=notes.VECTORIZE)
            sch.annotate(cache, 16, key=notes.PARALLEL)


class Prefetch:
    """For operands that will be out of cache. Where they are in it, the hints cost about 5%."""

    def apply(self, sch: Schedule) -> bool:
        if not any(PREFETCH in stage.annotations for stage in sch.state.stages):
            sch.annotate(sch.get_stage(sch.state.stages[-1]), 1, key=PREFETCH)
        return True
