"""Padding that is written inside a stage, taken out into a copy."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from ray_msched.errors import IllegalStep
from ray_msched.ir.affine import as_conditions, from_index
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.edges import common_edge
from ray_msched.ir.expr import Axis, Const, Expr, Op, Read, is_op
from ray_msched.ir.extremes import most_over
from ray_msched.ir.index import Index
from ray_msched.ir.sizes import extent_of, index_of, sizes_in
from ray_msched.ir.tensor import Tensor
from ray_msched.schedule.definition import Definition
from ray_msched.schedule.primitives import checks
from ray_msched.schedule.state import Stage, State

_MOST_GROWTH = 8


def cache_padding(state: State, stage: Stage) -> Stage:
    checks.require_live(stage, "cache the padding of")
    checks.require_unordered(stage, "cache the padding of")
    found = stage.definition.remember("cache_padding", _padded_copy)
    if found is None:
        raise IllegalStep(
            f"cannot cache the padding of {stage}: it has no where(test, X[index], constant) "
            "whose test only keeps that index in range."
        )
    padded, reader = found
    for source in padded.sources:
        if source in state.writers:
            checks.require_whole(state.writers[source], "pad")
    copy = state.add_stage(padded, padded.tensor.name, state.stages.index(stage))
    state.redefine(stage, reader)
    return copy


def cache_edges(state: State, stage: Stage, *, source: int) -> Stage:
    checks.require_live(stage, "cache the edges of")
    checks.require_unordered(stage, "cache the edges of")
    found = stage.definition.remember(("cache_edges", source), lambda own: _extended_copy(own, source))
    if found is None:
        raise IllegalStep(
            f"cannot cache the edges of source {source} of {stage}: it must always be read, with one kind "
            "of clamp, reflection or wrap in each dimension."
        )
    extended, reader = found
    if (tensor := extended.sources[0]) in state.writers:
        checks.require_whole(state.writers[tensor], "extend")
    copy = state.add_stage(extended, extended.tensor.name, state.stages.index(stage))
    state.redefine(stage, reader)
    return copy


def _extended_copy(definition: Definition, position: int) -> tuple[Definition, Definition] | None:
    source = definition.sources[position] if 0 <= position < len(definition.sources) else None
    reads = {access: access.affine_indices for access in definition.reads if access.tensor is source}
    if source is None or not all(reads.values()) or definition.has_sizes or sizes_in(source.shape):
        return None
    columns = zip(*(indices or () for indices in reads.values()), strict=True)
    rules = [common_edge(column, extent) for column, extent in zip(columns, source.shape, strict=True)]
    edges = [rule for rule in rules if rule]
    shape = tuple(edge.extent for edge in edges)
    if (
        len(edges) < len(rules)
        or all(e.is_straight for e in edges)
        or prod(shape) > _MOST_GROWTH * prod(source.shape)
    ):
        return None
    axes = tuple(IterDomain(extent, f"e{dim}_") for dim, extent in enumerate(shape))
    variables = {axis: Axis(axis) for axis in (*axes, *definition.all_axes)}
    places = [
        from_index(edge.source_of(Index.of(axis)), variables) for edge, axis in zip(edges, axes, strict=True)
    ]
    copy = Tensor(f"{source.name}_extended", shape, source.dtype)

    def replace(node: Expr, _: tuple[Expr, ...]) -> Expr | None:
        if isinstance(node, Read) and (indices := reads.get(definition.access(node))):
            return Read(
                copy, [from_index(e.place_of(i), variables) for e, i in zip(edges, indices, strict=True)]
            )
        return None

    return Definition(copy, axes, Read(source, places)), definition.replacing(replace)


def _padded_copy(definition: Definition) -> tuple[Definition, Definition] | None:
    for node in definition.nodes:
        if not is_op(node, "where"):
            continue
        test, read, fill = node.args
        if isinstance(read, Const):
            test, read, fill = Op("not", (test,), "bool"), fill, read
        if not (isinstance(read, Read) and isinstance(fill, Const)):
            continue
        conditions, indices = as_conditions(test), definition.access(read).affine_indices
        if conditions and indices and (padded := _padding(read.tensor, indices, conditions, fill)):
            variables = {axis: Axis(axis) for axis in definition.all_axes}
            moved = [from_index(index - index.bounds()[0], variables) for index in indices]
            return padded, _with_node(definition, node, Read(padded.tensor, moved))
    return None


def _with_node(definition: Definition, old: Expr, new: Expr) -> Definition:
    return definition.replacing(lambda node, _: new if node is old else None)


def _padding(
    source: Tensor, indices: Sequence[Index], conditions: Sequence[Index], fill: Const
) -> Definition | None:
    """The source over the whole range of the indices, if each condition only bounds one of them."""
    if any(index.sizes for index in indices):
        return None
    lows = [index.bounds()[0] for index in indices]
    highs = [most_over(each, each.domains, by_length=True) for each in indices]
    highs = [
        high if high.sizes else Index.of(each.bounds()[1]) for high, each in zip(highs, indices, strict=True)
    ]
    firsts, lasts = list(lows), list(highs)
    for condition in conditions:
        for dim, index in enumerate(indices):
            if not (lower := index - condition).terms:
                firsts[dim] = max(firsts[dim], lower.constant)
            elif not (upper := index + condition).domains and not (excess := upper - lasts[dim]).terms:
                lasts[dim] += min(excess.constant, 0)
            else:
                continue
            break
        else:
            return None
    shape = tuple(extent_of(high - low + 1) for low, high in zip(lows, highs, strict=True))
    is_inside = all(
        0 <= first <= last.bounds()[1] and (index_of(size) - 1 - last).bounds()[0] >= 0
        for first, last, size in zip(firsts, lasts, source.shape, strict=True)
    )
    padded = Tensor(f"{source.name}_padded", shape, source.dtype)
    if not is_inside or prod(padded.capacity) > _MOST_GROWTH * prod(source.capacity):
        return None
    axes = tuple(IterDomain(size, f"p{dim}_") for dim, size in enumerate(shape))
    places = [Axis(axis) + low for axis, low in zip(axes, lows, strict=True)]
    tests = [place >= first for place, first, low in zip(places, firsts, lows, strict=True) if first > low]
    tests += [
        place <= extent_of(last)
        for place, last, high in zip(places, lasts, highs, strict=True)
        if last != high
    ]
    return Definition(padded, axes, where_all(tests, Read(source, places), fill))


def conjunction(tests: Sequence[Expr]) -> Expr:
    return tests[0] if len(tests) == 1 else Op("and", (tests[0], conjunction(tests[1:])), "bool")


def where_all(tests: Sequence[Expr], value: Expr, otherwise: Const) -> Expr:
    return Op("where", (conjunction(tests), value, otherwise), value.dtype) if tests else value
