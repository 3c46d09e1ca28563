"""Rules that make padding cost the same however the user wrote it."""

from __future__ import annotations

from contextlib import suppress
from math import prod

from ray_msched.errors import IllegalStep
from ray_msched.ir.affine import as_conditions
from ray_msched.ir.expr import Expr, is_op
from ray_msched.ir.index import Division
from ray_msched.schedule import Schedule, StageRef
from ray_msched.schedule.primitives.zeros import padded_dims, zero_tests
from ray_msched.schedule.state import Stage, State
from ray_msched.space.patterns import share_where, volume

_MOST_KEPT = 0.95
_LEAST_REUSE = 200  # of each weight, since skipping costs a pass over them all


class SkipZeros:
    """A sum of products skips an operand's zeros: interleaved ones, or padding that is a good part of it."""

    def apply(self, sch: Schedule, stage: StageRef) -> list[Schedule]:
        own = sch.get(stage)
        if own.definition.combiner != "sum" or not is_op(own.definition.value, "mul"):
            return [sch]
        chain = _interleaving_producers(sch.state, own)
        if not chain and not any(map(_is_interleaved, own.definition.value.args)):
            return [*_skipping_padding(sch, stage), sch]
        skipping = sch.copy()
        try:
            for producer in chain:
                skipping.compute_inline(skipping.get_stage(sch.state.created.index(producer)))
            skipping.skip_zeros(stage)
        except IllegalStep:
            return [sch]
        return [skipping, sch]


def _skipping_padding(sch: Schedule, stage: StageRef) -> list[Schedule]:
    """Never along the last padded dimension, which register tiles run along."""
    definition = sch.get(stage).definition
    weights = min((prod(source.capacity) for source in definition.sources), default=0)
    if volume(definition.all_axes) < _LEAST_REUSE * weights:
        return []
    skipping = sch.copy()
    with suppress(IllegalStep):
        skipping.cache_padding(stage)
    dims = padded_dims(skipping.state, skipping.get(stage))
    kept, dim = min(((share_where(dims[dim][1]), dim) for dim in sorted(dims)[:-1]), default=(1.0, 0))
    if kept <= _MOST_KEPT:
        with suppress(IllegalStep):
            skipping.skip_padding(stage, dim)
            return [skipping]
    return []


def _is_interleaved(value: Expr) -> bool:
    conditions = (condition for test in zero_tests(value)[0] for condition in as_conditions(test) or ())
    return any(isinstance(atom, Division) and atom.remainder for each in conditions for atom in each.terms)


def _interleaving_producers(state: State, stage: Stage) -> list[Stage]:
    """The stages from an operand, through any padding of it, back to one that interleaves zeros."""
    for producer in state.producers(stage):
        if not producer.is_reduction:
            if _is_interleaved(producer.definition.value):
                return [producer]
            if zero_tests(producer.definition.value)[0]:
                earlier = [
                    each for each in state.producers(producer) if _is_interleaved(each.definition.value)
                ]
                if earlier:
                    return [producer, earlier[0]]
    return []


class ExtractPadding:
    """Padding written inside a reduction becomes a stage, which the search then places or inlines again."""

    def apply(self, sch: Schedule, stage: StageRef) -> list[Schedule]:
        definition = sch.get(stage).definition
        if volume(definition.reduce_axes) > 1 and not definition.guarded_term[0]:
            with suppress(IllegalStep):
                sch.cache_padding(stage)
        return [sch]
