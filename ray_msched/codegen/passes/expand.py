"""Unrolled loops become copies of their body, and vectorised loops become stores of whole vectors."""

from __future__ import annotations

from dataclasses import replace

from ray_msched.codegen.facts import Facts
from ray_msched.codegen.rewriter import Rewriter, Values
from ray_msched.codegen.statements import Block, For, If, Lanes, Statement, Store, guarded
from ray_msched.codegen.values import Conditions, Load, Node, ValueBuilder
from ray_msched.errors import Error
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.extremes import least_over
from ray_msched.ir.index import ZERO, Index
from ray_msched.schedule.state import LoopKind
from ray_msched.target import Target

_MAX_COPIES = 4096
_NARROWEST_VECTOR_BYTES = 16


def expand_tiles(block: Block, target: Target) -> Block:
    return _Expand(target).block(block, Facts(), {})


class _Expand(Rewriter):
    def __init__(self, target: Target) -> None:
        self.vector_bytes = target.vector_bytes
        self.copies = 1

    def loop(self, loop: For, facts: Facts, values: Values) -> Block:
        if loop.kind is LoopKind.VECTORIZED:
            return self._vectorised(loop, facts, values)
        if loop.kind is not LoopKind.UNROLLED:
            return super().loop(loop, facts, values)
        extent = loop.loop.extent
        self.copies *= extent
        if self.copies > _MAX_COPIES:
            raise Error(f"unrolling makes over {_MAX_COPIES} copies of a statement. Unroll fewer loops.")
        steps = [self.block(loop.body, facts, {**values, loop.loop: Index.of(i)}) for i in range(extent)]
        self.copies //= extent
        return tuple(statement for step in steps for statement in step)

    def _vectorised(self, loop: For, facts: Facts, values: Values) -> Block:
        guards: Conditions = ()
        (store,) = loop.body
        while isinstance(store, If):
            guards += store.conditions
            (store,) = store.body
        assert isinstance(store, Store)
        guards = tuple(guard.substitute(values) for guard in guards)
        full = self.vector_bytes // loop.item
        result: list[Statement] = []
        for start in range(0, loop.loop.extent, full):
            count = min(full, loop.loop.extent - start)
            width = max(1 << (count - 1).bit_length(), _NARROWEST_VECTOR_BYTES // loop.item)
            # Lanes that are certainly off at the end of the vector make it a partial one.
            while count and facts.undecided(_at(guards, loop.loop, Index.of(start + count - 1))) is None:
                count -= 1
            if count:
                is_scalar = start + 1 == loop.loop.extent and not loop.loop.is_reduction
                lanes = Lanes(IterDomain(count), width)
                position = Index({} if is_scalar else {lanes.lane: 1}, start)
                vector = replace(store, lanes=None if is_scalar else lanes)
                here = _at(guards, loop.loop, position)
                result += self._vector(vector, here, facts, {**values, loop.loop: position})
        return _merged_folds(result)

    def _vector(self, store: Store, guards: Conditions, facts: Facts, values: Values) -> Block:
        """The store under its guards. Where they differ by lane, it is masked or goes lane by lane."""
        left = facts.undecided(guards)
        if left is None:
            return ()
        if store.lanes is None or not any(store.lanes.lane in guard.domains for guard in left):
            return guarded(left, (self.store(store, facts.assuming(left), values),))
        lane = store.lanes.lane
        if all(guard.sizes and guard.stride(lane) == -1 for guard in left if lane in guard.domains):
            limits = tuple(guard.substitute({lane: ZERO}) + 1 for guard in left if lane in guard.domains)
            first = facts.undecided(_at(left, lane, ZERO))
            masked = replace(store, lanes=store.lanes._replace(limits=limits))
            return (
                () if first is None else guarded(first, (self.store(masked, facts.assuming(left), values),))
            )
        scalar = self.store(replace(store, lanes=None), facts.assuming(left), values)
        by_lane = (For(lane, LoopKind.SERIAL, guarded(left, (scalar,))),)
        everywhere = facts.undecided(least_over(guard, [lane]) for guard in left)
        if everywhere is None:
            return by_lane
        return guarded(everywhere, (self.store(store, facts.assuming(left), values),), by_lane)


def _at(guards: Conditions, loop: IterDomain, position: Index) -> Conditions:
    return tuple(guard.substitute({loop: position}) for guard in guards)


def _merged_folds(block: list[Statement]) -> Block:
    """Whole vectors that fold into one element are combined first, since folding lanes is slow."""
    first = block[0] if block else None
    if not isinstance(first, Store) or first.combiner is None or first.lanes is None or first.lanes.limits:
        return tuple(block)
    lanes, builder = first.lanes, ValueBuilder()
    parts, rest = [], []
    for store in block:
        if (
            isinstance(store, Store)
            and store.lanes
            and not store.lanes.limits
            and store.lanes.lane.extent == lanes.lane.extent
        ):
            shared = {store.lanes.lane: Index({lanes.lane: 1})}

            def on_shared_lane(node: Node, shared: Values = shared) -> Node:
                assert isinstance(node, Load)  # a fold only ever empties accumulators
                return replace(node, index=node.index.substitute(shared))

            parts.append(builder.extend(store.value, on_shared_lane))
        else:
            rest.append(store)
    while len(parts) > 1:
        parts = [*parts[2:], builder.combine(first.combiner, parts[0], parts[1])]
    return (replace(first, value=builder.finish(parts[0])), *rest)
