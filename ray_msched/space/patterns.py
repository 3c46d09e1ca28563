"""How a stage's loops move through memory. This is all that the rules know of a computation."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from math import gcd, prod
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from ray_msched.errors import IllegalStep
from ray_msched.ir.affine import as_conditions
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.edges import straightened
from ray_msched.ir.expr import Const, Expr, is_op
from ray_msched.ir.index import ZERO, Division, Index, flatten
from ray_msched.ir.tensor import Tensor
from ray_msched.schedule import LoopRef, Schedule, StageRef
from ray_msched.schedule.definition import Definition
from ray_msched.schedule.state import Stage, State
from ray_msched.space import notes

_EXTENT = attrgetter("extent")
_MOST_STEPS_COUNTED = 1 << 16
_LEAST_DENSITY = 0.01


class Walk(NamedTuple):
    """An access as a flat offset over the loops."""

    tensor: Tensor
    offset: Index

    def moves_with(self, loop: IterDomain) -> bool:
        return loop in self.offset.domains


class Pattern:
    """A snapshot of one stage; take another after changing its loops."""

    def __init__(self, state: State, stage: Stage) -> None:
        point, definition = state.resolved_point(stage), stage.definition

        def walk(tensor: Tensor, indices: tuple[Index | None, ...]) -> Walk:
            return Walk(
                tensor,
                flatten([straightened(i or ZERO)[0].substitute(point) for i in indices], tensor.capacity),
            )

        self.write = walk(stage.tensor, definition.axis_indices[: len(definition.axes)])
        self.reads = [walk(*access) for access in definition.reads]
        tests = (as_conditions(node.args[0]) for node in definition.nodes if is_op(node, "where", "needed"))
        self.conditions = [each.substitute(point) for test in tests for each in test or ()]
        if notes.SLIDE in stage.annotations:  # a window's rows must stay a loop of their own
            self.conditions += [each for each in point.values() if not each.domains.issubset(stage.loops)]
        # Loops around another stage belong to the rule that placed that stage.
        taken = max((i + 1 for i, loop in enumerate(stage.loops) if loop in state.attach_map), default=0)
        self.loops = [loop for loop in stage.loops[taken:] if loop.extent > 1]
        self.unit_loops = [loop for loop in stage.loops[taken:] if loop.extent == 1]
        self.spatial = [loop for loop in self.loops if not loop.is_reduction]
        self.reduction = [loop for loop in self.loops if loop.is_reduction]
        self.varying = {
            loop for guard in stage.guards if guard.sizes for loop in state.resolve(guard).domains
        }
        self.is_marked = bool(definition.scattered_axis) or any(loop in state.kinds for loop in stage.loops)

    def is_reused_along(self, read: Walk) -> list[IterDomain]:
        """The spatial loops that read the same elements again."""
        return [loop for loop in self.spatial if not read.moves_with(loop)]

    def continues(self, outer: IterDomain, inner: IterDomain) -> bool:
        """Whether every access steps through the two loops as it would through one."""
        if (
            inner in self.varying
            or outer.is_reduction != inner.is_reduction
            or any({outer, inner} & c.domains for c in self.conditions)
        ):
            return False
        return all(
            steps_evenly(walk.offset, outer, inner, inner.extent) for walk in (self.write, *self.reads)
        )

    def contiguity(self, loop: IterDomain) -> tuple[bool, bool, int]:
        """Orders the spatial loops by how well neighbouring lanes or threads would run along them."""
        reads = any(read.offset.stride(loop) == 1 for read in self.reads)
        return reads, self.write.offset.stride(loop) == 1, loop.extent

    def row_loop(self, vector: IterDomain) -> IterDomain | None:
        """The loop for a tile's rows: best of all, one along which some operand's vectors stay the same."""
        shared = {
            loop for read in self.reads if read.moves_with(vector) for loop in self.is_reused_along(read)
        }
        periodic = {
            loop
            for condition in self.conditions
            for atom in condition.terms
            if isinstance(atom, Division)
            for loop in atom.dividend.domains
        }
        others = [loop for loop in reversed(self.spatial) if loop is not vector]
        return max(
            others, key=lambda loop: (loop not in periodic, loop in shared, min(loop.extent, 8)), default=None
        )

    def period(self) -> tuple[IterDomain, int] | None:
        """A loop and a factor such that splitting there lets a `//` or `%` fold away."""
        for index in (*(read.offset for read in self.reads), *self.conditions):
            for atom in index.terms:
                if isinstance(atom, Division):
                    inside = [loop for loop in self.loops if loop in atom.dividend.terms]
                    for loop in [loop for loop in inside if not loop.is_reduction] or inside:
                        factor = atom.divisor // gcd(atom.divisor, atom.dividend.terms[loop])
                        if 1 < factor < loop.extent:
                            return loop, factor
        return None


def steps_evenly(offset: Index, outer: IterDomain, inner: IterDomain, extent: int) -> bool:
    stride = offset.stride(inner)
    return stride is not None and offset.stride(outer) == stride * extent


def loop_refs(sch: Schedule, stage: StageRef) -> dict[IterDomain, LoopRef]:
    return dict(zip(sch.get(stage).loops, sch.get_loops(stage), strict=True))


def split_periods(sch: Schedule, stage: StageRef) -> Pattern:
    """Split loops where divisions then fold."""
    while period := (pattern := Pattern(sch.state, sch.get(stage))).period():
        sch.split(loop_refs(sch, stage)[period[0]], [None, period[1]])
    return pattern


def straighten(sch: Schedule, stage: StageRef) -> Pattern:
    """Also fuse the loops that are contiguous in every access."""
    pattern = split_periods(sch, stage)
    while pair := next((pair for pair in pairwise(pattern.loops) if pattern.continues(*pair)), None):
        loops, refs = sch.get(stage).loops, loop_refs(sch, stage)
        between = loops[loops.index(pair[0]) : loops.index(pair[1]) + 1]
        others = [loop for loop in between if loop not in pair]
        if others:
            sch.reorder(*(refs[loop] for loop in (*others, *pair)))
        sch.fuse(*(refs[loop] for loop in pair))
        pattern = Pattern(sch.state, sch.get(stage))
    return pattern


def fuse_epilogue(sch: Schedule, stage: StageRef, loop: LoopRef) -> None:
    """Apply the stage's consumer to each tile as `loop` finishes it, if it is elementwise."""
    consumers = sch.state.consumers(sch.get(stage))
    if len(consumers) == 1 and notes.PACK not in consumers[0].annotations:
        with suppress(IllegalStep):
            sch.reverse_compute_at(sch.get_stage(consumers[0]), loop)


def is_minor(state: State, stage: Stage) -> bool:
    """So small a share of the work that choices there would only dilute the search and slow the compiler."""
    return 200 * volume(stage.definition.all_axes) < max(
        volume(each.definition.all_axes) for each in state.stages
    )


def share_where(conditions: Sequence[Index]) -> float:
    """The share of steps at which every index is >= 0; 1 if they divide. Many steps are sampled."""
    loops = list({loop for condition in conditions for loop in condition.domains})
    divides = any(not isinstance(atom, IterDomain) for condition in conditions for atom in condition.terms)
    if not loops or divides:
        return 1.0
    extents = list(map(_EXTENT, loops))
    if volume(loops) > _MOST_STEPS_COUNTED:
        points = np.random.default_rng(0).integers(
            0, np.sort(extents)[:, None], (len(loops), _MOST_STEPS_COUNTED)
        )
        loops.sort(key=lambda loop: (loop.extent, loop.name))
    else:
        points = np.indices(extents)
    steps: dict[object, np.ndarray] = dict(zip(loops, points, strict=True))
    steps |= {size: np.array(size.high) for condition in conditions for size in condition.sizes}
    holds = np.ones(steps[loops[0]].shape, bool)
    for condition in conditions:
        holds &= sum(scale * steps[loop] for loop, scale in condition.terms.items()) >= -condition.constant
    return float(holds.mean())


def density_of(definition: Definition) -> float:
    """The share of its steps that are not skipped."""
    conditions = definition.guarded_term[0] + definition.needed_where
    periods = {atom for c in conditions for atom in c.terms if isinstance(atom, Division) and atom.remainder}
    places = definition.scattered_axis.extent if definition.scattered_axis else 1
    return max(share_where(conditions), _LEAST_DENSITY) / prod(each.divisor for each in periods) / places


def is_selection(node: Expr) -> bool:
    """A `where` that picks between two formulas by an index's being one value."""
    if (
        not is_op(node, "where")
        or not is_op(node.args[0], "eq")
        or any(isinstance(arm, Const) for arm in node.args[1:])
    ):
        return False
    return as_conditions(node.args[0]) is not None


def volume(loops: list[IterDomain] | tuple[IterDomain, ...]) -> int:
    return prod(map(_EXTENT, loops))
