"""A stage that picks one of several formulas by its position gets straight-line code for all of them."""

from __future__ import annotations

from contextlib import suppress

from ray_msched.errors import IllegalStep
from ray_msched.ir.affine import as_conditions
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.index import Division, Index
from ray_msched.schedule import LoopRef, Schedule, StageRef
from ray_msched.schedule.state import Stage
from ray_msched.schedule.tiles import lanes_of
from ray_msched.space.patterns import is_selection, loop_refs, split_periods
from ray_msched.space.protocols import UsesContext

_MOST_FORMULAS = 8


class UnrollSelections(UsesContext):
    """The short loop that chooses moves next to the vectors, and is unrolled, so that its tests fold.

    A producer of the same kind, as in the two passes of a Winograd transform, is computed tile by tile.
    """

    def apply(self, sch: Schedule, stage: StageRef) -> list[Schedule]:
        own = sch.get(stage)
        if not own.is_transformed and own.storage is None and _chooses(own):
            tiles = self._unroll(sch, stage)
            for producer in sch.state.producers(own):
                if (
                    tiles
                    and _chooses(producer)
                    and not producer.is_transformed
                    and producer not in sch.state.constant_stages()
                ):
                    with suppress(IllegalStep):
                        sch.compute_at(sch.get_stage(producer), tiles)
                        self._unroll(sch, sch.get_stage(producer))
        return [sch]

    def _unroll(self, sch: Schedule, stage: StageRef) -> LoopRef | None:
        """Gives the innermost loop over whole tiles."""
        own = sch.get(stage)
        pattern = split_periods(sch, stage)
        refs, point = loop_refs(sch, stage), sch.state.resolved_point(own)
        tests = [
            each.substitute(point)
            for node in own.definition.nodes
            if is_selection(node)
            for each in as_conditions(node.args[0]) or ()
        ]
        choosing = [
            loop
            for loop in pattern.loops
            if loop.extent <= _MOST_FORMULAS and any(loop in each.domains for each in tests)
        ]
        others = [loop for loop in own.loops if loop not in choosing]
        if len(choosing) != 1 or not (long := [loop for loop in others if loop.extent > 1]):
            return None
        vector = long[-1]
        # Short loops that pick among a producer's formulas belong to the tile too.
        picked = {loop for each in sch.state.producers(own) for loop in _picking(own, each, point)}
        within = [loop for loop in others if loop in picked and loop is not vector]
        tiles = [refs[loop] for loop in others if loop not in within and loop is not vector]
        strips, lanes = sch.split(
            refs[vector], [None, min(lanes_of(own, self.context.target), vector.extent)]
        )
        sch.reorder(*tiles, *(refs[loop] for loop in within), strips, refs[choosing[0]], lanes)
        sch.unroll(refs[choosing[0]])
        sch.vectorize(lanes)
        return tiles[-1] if tiles else None


def _choosers(stage: Stage) -> list[IterDomain]:
    """The axes that its selections test, if each is short or is taken modulo a small number."""
    tests = [
        each
        for node in stage.definition.nodes
        if is_selection(node)
        for each in as_conditions(node.args[0]) or ()
    ]
    atoms = {atom for each in tests for atom in each.terms}
    if all(
        atom.extent <= _MOST_FORMULAS
        if isinstance(atom, IterDomain)
        else isinstance(atom, Division) and atom.remainder and atom.divisor <= _MOST_FORMULAS
        for atom in atoms
    ):
        return [axis for axis in stage.definition.axes if any(axis in each.domains for each in tests)]
    return []


def _chooses(stage: Stage) -> bool:
    if stage.is_reduction or stage.definition.is_sequential:
        return False
    axes = _choosers(stage)
    return len(axes) == 1 and (
        axes[0] is not stage.definition.axes[-1]
        or (axes[0].extent > _MOST_FORMULAS and len(stage.definition.reads) > 4)
    )


def _picking(reader: Stage, producer: Stage, point: dict[IterDomain, Index]) -> set[IterDomain]:
    dims = (
        [producer.definition.axes.index(axis) for axis in _choosers(producer)] if _chooses(producer) else []
    )
    indices = [read.indices[dim] for read in reader.definition.reads_of(producer.tensor) for dim in dims]
    return {loop for index in indices if index for loop in index.substitute(point).domains}
