"""The first and last vectors of a row get code of their own, so that those between them meet no edge.

In each part the indices then fold by their ranges alone: to straight lines inside, and to constants outside.
"""

from __future__ import annotations

from collections.abc import Iterator

from ray_msched.codegen.facts import Facts
from ray_msched.codegen.rewriter import Rewriter, Values
from ray_msched.codegen.statements import TILE_KINDS, Block, For, stores_in, walk
from ray_msched.codegen.values import conditions_in, loads_in
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.edges import straightened
from ray_msched.ir.extremes import least_over
from ray_msched.ir.index import Index
from ray_msched.schedule.state import LoopKind
from ray_msched.target import Target

_MOST_PEELED = 3  # iterations at either end


def peel_edges(block: Block, target: Target) -> Block:
    has_edges = any(_edge_tests(block, _lanes(block)))
    return _Peeler().block(block, Facts(), {}) if has_edges else block


class _Peeler(Rewriter):
    def loop(self, loop: For, facts: Facts, values: Values) -> Block:
        inner = [each for each in walk(loop.body) if isinstance(each, For)]
        is_row = all(each.kind in TILE_KINDS or each.loop.is_reduction for each in inner)
        if loop.kind is not LoopKind.SERIAL or not is_row or loop.loop.is_reduction:
            return super().loop(loop, facts, values)
        tests = {
            least_over(t, [each.loop for each in inner]) for t in _edge_tests(loop.body, _lanes((loop,)))
        }
        head, tail = _ends(
            loop.loop, [test for test in tests if test.domains == {loop.loop} and not test.sizes]
        )
        if not head and not tail:
            return super().loop(loop, facts, values)
        extent = loop.loop.extent
        middle = IterDomain(extent - head - tail, loop.loop.name)

        def at(position: Index) -> Block:
            return Rewriter().block(loop.body, facts, {loop.loop: position})

        first, last = (
            [each for step in steps for each in at(Index.of(step))]
            for steps in (range(head), range(extent - tail, extent))
        )
        return (*first, For(middle, loop.kind, at(Index.of(middle) + head)), *last)


def _lanes(block: Block) -> set[IterDomain]:
    """A scan's loop counts too, for its first step is an edge."""
    loops = (each for each in walk(block) if isinstance(each, For))
    return {each.loop for each in loops if each.kind is LoopKind.VECTORIZED or each.loop.is_ordered}


def _edge_tests(block: Block, lanes: set[IterDomain]) -> Iterator[Index]:
    for store in stores_in(block):
        for load in loads_in(store.value):
            yield from straightened(load.index, lanes)[1]
        for condition in conditions_in(store.value):
            straight, needed = straightened(condition, lanes)
            yield from (each for each in (straight, *needed) if not each.domains.isdisjoint(lanes))


def _ends(loop: IterDomain, tests: list[Index]) -> tuple[int, int]:
    """How many iterations at each end fail a test that all the others pass."""
    head = tail = 0
    for test in tests:
        steps = range(min(_MOST_PEELED + 1, (loop.extent + 1) // 2))
        first = next((step for step in steps if test.at({loop: step}) >= 0), None)
        last = next((step for step in steps if test.at({loop: loop.extent - 1 - step}) >= 0), None)
        if first is not None and last is not None:
            head, tail = max(head, first), max(tail, last)
    return head, tail
