"""What a schedule starts from: the DAG or a rewrite of it, with each scan's step put together."""

from __future__ import annotations

import functools
import json

from ray_msched.errors import IllegalStep
from ray_msched.ir.dag import ComputeDAG
from ray_msched.ir.domain import SizeDomain
from ray_msched.ir.expr import SizeValue
from ray_msched.ir.index import Index
from ray_msched.ir.sizes import Size
from ray_msched.schedule.primitives import placement
from ray_msched.schedule.state import Stage, State


def first_state(dag: ComputeDAG) -> State:
    state = State(dag)
    _arrange_scans(state)
    return state


def use_variant(state: State, *, name: str, of: str, dag: str) -> None:
    """The trace holds the variant whole, so that replaying it needs no rewrite."""
    variant = _parsed(dag, state.dag.sizes if of == strict_hash(state.dag) else ())
    if state.variant or of != strict_hash(state.dag):
        raise IllegalStep(f"the variant {name} was made for another computation. Tune this one.")
    if (variant.tolerance or 0) > (state.dag.tolerance or 0):
        raise IllegalStep(f"the variant {name} needs a tolerance of {variant.tolerance}. Give the DAG that.")
    if signature(variant) != signature(state.dag):
        raise IllegalStep(
            f"the variant {name} has other inputs or outputs. Keep their order, shapes and types."
        )
    vars(state).update(vars(first_state(variant)), variant=name)


def signature(dag: ComputeDAG) -> object:
    return [(each.shape, each.dtype, each.constant) for each in dag.inputs], [
        (each.shape, each.dtype) for each in dag.outputs
    ]


@functools.lru_cache(256)
def strict_hash(dag: ComputeDAG) -> str:
    return dag.with_tolerance(None).structural_hash


@functools.lru_cache(64)
def _parsed(text: str, sizes: tuple[SizeDomain, ...]) -> ComputeDAG:
    """With the names that the sizes have now."""
    try:
        dag = ComputeDAG.from_json(json.loads(text))
        renamed = {
            old.name: Size(SizeValue(new))
            for old, new in zip(dag.sizes, sizes, strict=False)
            if old is not new
        }
        return dag.at(renamed) if renamed else dag
    except ValueError as error:
        raise IllegalStep(
            f"this trace's variant is damaged ({error}). Export it again from its source."
        ) from None


def _arrange_scans(state: State) -> None:
    """Where a step mixes elements, all of it ends before the next begins, its reductions included."""
    for scan in [stage for stage in state.stages if stage.tensor.previous]:
        definition, parts = scan.definition, _parts_of_step(state, scan)
        (time,) = (axis for axis in definition.axes if axis.is_ordered)
        mixed = set(definition.coupled_axes)
        if parts:
            mixed |= {
                axis
                for dim, axis in enumerate(definition.axes)
                if axis is not time and not _is_batch(scan, parts, dim)
            }
        if mixed or parts:
            scan.loops = sorted(scan.loops, key=lambda loop: 2 if loop in mixed else loop is time)
            scan.is_transformed = scan.mixes_elements = True
        for part in reversed(parts):
            placement.place(state, part, time)


def _parts_of_step(state: State, scan: Stage) -> list[Stage]:
    found: list[Stage] = []
    reached: set[object] = {scan.tensor.previous}
    for stage in state.stages[: state.stages.index(scan)]:
        if not reached.isdisjoint(stage.definition.sources):
            found.append(stage)
            reached.add(stage.tensor)
    return found


def _is_batch(scan: Stage, parts: list[Stage], dim: int) -> bool:
    """Whether every read of the last step, through any part, is at the element's own place in a dimension."""
    own = {scan: Index.of(scan.definition.axes[dim])}
    for stage in (scan, *reversed(parts)):
        for read in stage.definition.reads:
            part = next((each for each in parts if each.tensor is read.tensor), None)
            if read.tensor is scan.tensor.previous and read.indices[dim] != own[stage]:
                return False
            if part is not None:
                if read.indices.count(own[stage]) != 1:
                    return False
                place = Index.of(part.definition.axes[read.indices.index(own[stage])])
                if own.setdefault(part, place) != place:
                    return False
    return True
