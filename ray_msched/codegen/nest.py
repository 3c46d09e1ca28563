"""From a stage of a schedule to loops, with its guards, its accumulators and the stages under it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import prod

from ray_msched.codegen.buffers import Buffers, checked_index
from ray_msched.codegen.long_sums import find_cut, in_float64
from ray_msched.codegen.size_guards import digits_of, hoisted, without_implied
from ray_msched.codegen.statements import TILE_KINDS, Allocate, Block, For, Store, guarded
from ray_msched.codegen.values import Apply, Buffer, Literal, Load, ValueBuilder
from ray_msched.ir import domain
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.extremes import most_over, undivided
from ray_msched.ir.index import Index, flatten, row_major_strides
from ray_msched.ir.normal_form import identity
from ray_msched.schedule.state import Box, LoopKind, Scope, Stage
from ray_msched.schedule.tiles import MAX_ACCUMULATORS, accumulator_start, lanes_of, strip_width
from ray_msched.target import Target

# By position: what to put around the loops from there inward, innermost first.
Surroundings = dict[int, list[Callable[[Block], Block]]]

_SKIPPABLE = (LoopKind.SERIAL, LoopKind.SLIDING, LoopKind.PARALLEL, LoopKind.BLOCK)


class NestBuilder:
    most_accumulators = MAX_ACCUMULATORS
    cuts_long_sums = True

    def __init__(self, buffers: Buffers, stage: Stage, target: Target) -> None:
        self.buffers, self.stage, self.target = buffers, stage, target
        self.state = buffers.state
        self.item = stage.definition.widest_item
        self.lanes = lanes_of(stage, target)
        self.loops = list(stage.loops)
        self.kinds = {loop: self.state.kind(loop) for loop in stage.loops}
        self.init_at = stage.loops.index(stage.init_loop) if stage.init_loop else None
        self.strips: dict[IterDomain, Index] = {}
        tail = self._strip_mine()
        guards = without_implied([*map(self.resolve, stage.guards), *tail])
        if target.kind == "cpu":  # a fused vector loop's guard then counts lanes
            guards = [undivided(guard, of_loops=True) if guard.sizes else guard for guard in guards]
        self.guards = self._with_hoisted(guards)
        self.block_at = (
            self._cut_long_sum() if self.cuts_long_sums and not stage.definition.scattered_axis else None
        )
        self.buffer = buffers.of[stage.tensor]
        self.index = buffers.written_index(stage, self.resolve)

    def resolve(self, index: Index) -> Index:
        return self.state.resolve(index).substitute(self.strips)

    @property
    def _outermost(self) -> int:
        """The position of the first reduction loop."""
        return next(i for i, loop in enumerate(self.loops) if loop.is_reduction)

    def _with_hoisted(self, guards: list[Index]) -> list[Index]:
        depth = next(
            (i for i, loop in enumerate(self.loops) if self.kinds[loop] not in _SKIPPABLE), len(self.loops)
        )
        return guards + hoisted(guards, self.loops, depth)

    def _strip_mine(self) -> list[Index]:
        """Turn a long vectorised loop into a serial loop over short ones, and return its tail's guard."""
        if not self.loops or self.kinds[self.loops[-1]] is not LoopKind.VECTORIZED:
            return []
        loop = self.loops[-1]
        width = strip_width(loop, self.lanes)
        if width == loop.extent:
            return []
        _, outer, inner = domain.split(loop, width)
        self.loops[-1:] = outer, inner
        self.kinds.update({outer: LoopKind.SERIAL, inner: LoopKind.VECTORIZED})
        self.strips[loop] = Index.of(outer) * width + Index.of(inner)
        return [-self.strips[loop] + (loop.extent - 1)]

    def _cut_long_sum(self) -> int | None:
        """The position from which the loops sum one block. A loop is cut by bounds, so its counter stays."""
        cut = find_cut(self.stage.definition, self.loops, self.kinds)
        if cut is None:
            return None
        if cut.steps > 1:
            loop = self.loops[cut.position]
            blocks = domain.split(loop, cut.steps).outer
            self.loops.insert(cut.position, blocks)
            self.kinds[blocks] = LoopKind.SERIAL
            within = Index.of(loop) - Index.of(blocks) * cut.steps
            first, inner = {loop: Index.of(blocks) * cut.steps}, self.loops[cut.position + 2 :]
            self.guards += [
                most_over(guard, inner).substitute(first)
                for guard in self.guards
                if guard.sizes and (guard.stride(loop) or 0) < 0
            ]
            self.guards += within, -within + (cut.steps - 1)
        return cut.position + 1

    def build(self) -> Block:
        definition = self.stage.definition
        if definition.scattered_axis:
            return self._scatter(definition.scattered_axis)
        self.guards += self._wanted_tiles()
        conditions, term = definition.guarded_term
        builder = ValueBuilder()
        value = self.buffers.add_value(builder, self.stage, term, self.resolve)
        combiner = definition.combiner
        if combiner is None:
            store = Store(self.buffer, self.index, builder.finish(value))
            return self._wrap(0, self._levels(self.guards), (store,), {})

        start = accumulator_start(self.loops, self.kinds, self.lanes, self.most_accumulators)
        if self.block_at is not None:
            start = None if start is None else max(start, self.block_at)
            is_resumed = start is None or any(loop.is_reduction for loop in self.loops[self.block_at : start])
            self.init_at = self.block_at if is_resumed else None
        elif start is None and self.init_at is None:
            self.init_at = self._outermost
        first = (Literal(identity(combiner, self.buffer.dtype).value, self.buffer.dtype),)
        around: Surroundings = defaultdict(list)
        if self.init_at is not None:
            initialisation = self._over(self.init_at, Store(self.buffer, self.index, first))
            around[self.init_at].append(initialisation.__add__)
        if self.block_at is not None:
            self._add_up_blocks(self.block_at, around)

        # A skipped step must not skip the initialisation, so its conditions stay inside that.
        # A whole block may be skipped, since the total of the blocks has an initialisation of its own.
        point = dict(zip(definition.all_axes, map(self.resolve, self.stage.point), strict=True))
        levels = self._levels(self.guards)
        floor = self.init_at if self.init_at is not None else start or 0
        for level, found in self._levels(
            self._with_hoisted([each.substitute(point) for each in conditions])
        ).items():
            skips_block = self.block_at is not None and level < self.block_at
            levels.setdefault(max(level, self._outermost if skips_block else floor), []).extend(found)

        total = Load(self.buffer, self.index) if start is None else self._accumulator(start)
        update = Store(
            total.buffer, total.index, builder.finish(builder.combine(combiner, builder.add(total), value))
        )
        if start is None:
            return self._wrap(0, levels, (update,), around)
        steps = self._nest(self.loops[start:], start, levels, (update,), {}, guests=True)
        opening, closing = self._open_and_close(start, total, first)
        tile = _surrounded((Allocate((total.buffer,), (*opening, *steps, *closing)),), around, start)
        return self._wrap(len(self.loops) - start, levels, tile, around)

    def _wanted_tiles(self) -> list[Index]:
        """Guards that skip a tile if nobody uses any of it."""
        point = dict(zip(self.stage.definition.all_axes, map(self.resolve, self.stage.point), strict=True))
        tile = [loop for loop in self.loops if self.kinds[loop] in TILE_KINDS]
        guards = [most_over(each.substitute(point), tile) for each in self.stage.definition.needed_where]
        # A shared stage under a skipped tile could leave its threads waiting at a barrier.
        return guards if self.target.kind == "cpu" else []

    def _scatter(self, axis: IterDomain) -> Block:
        definition, builder = self.stage.definition, ValueBuilder()
        assert definition.combiner is not None
        (label, _), term = definition.value.args[0].args, definition.value.args[1]
        stride = row_major_strides(definition.tensor.capacity)[definition.axes.index(axis)]
        place, is_outside = checked_index(
            builder, self.buffers.add_value(builder, self.stage, label, self.resolve), axis.extent
        )
        offset = builder.apply("mul", place, builder.add(Literal(stride, "int64")))
        old = builder.add(Load(self.buffer, self.index, (), (offset,)))
        new = builder.combine(
            definition.combiner, old, self.buffers.add_value(builder, self.stage, term, self.resolve)
        )
        value = builder.apply("at", offset, builder.apply("where", is_outside, old, new))
        first = (Literal(identity(definition.combiner, self.buffer.dtype).value, self.buffer.dtype),)
        start, every = self._outermost, IterDomain(axis.extent)
        reset = For(
            every,
            LoopKind.SERIAL,
            self._over(start, Store(self.buffer, self.index + Index.of(every) * stride, first)),
        )
        update = Store(self.buffer, self.index, builder.finish(value))
        return self._wrap(0, self._levels(self.guards), (update,), {start: [(reset,).__add__]})

    def _add_up_blocks(self, block_at: int, around: Surroundings) -> None:
        """Each block is summed in the stage's own buffer, and then added to a total in float64."""
        outermost = self._outermost
        wide = self._tile_buffer("wide", "float64", Scope.STACK, self._tile_loops(outermost, False))
        builder = ValueBuilder()
        block = builder.apply("cast", builder.add(Load(self.buffer, self.index)), dtype="float64")
        add = Store(wide.buffer, wide.index, builder.finish(builder.apply("add", builder.add(wide), block)))
        stores = (
            (outermost, Store(wide.buffer, wide.index, (Literal(0.0, "float64"),))),
            (block_at, add),
            (outermost, Store(self.buffer, self.index, (wide, Apply("cast", (0,), "float32")))),
        )
        reset, update, result = (in_float64(self._over(*each), self.stage.definition) for each in stores)
        around[block_at].append(lambda body: body + update)
        around[outermost].append(lambda body: (Allocate((wide.buffer,), reset + body + result),))

    def _guest(self, stage: Stage) -> Block:
        return NestBuilder(self.buffers, stage, self.target).build()

    def _accumulator(self, start: int) -> Load:
        return self._tile_buffer("acc", self.buffer.dtype, Scope.REGISTER, self._tile_loops(start, True))

    def _tile_buffer(self, kind: str, dtype: str, scope: Scope, tile: list[IterDomain]) -> Load:
        shape = [loop.extent for loop in tile]
        return Load(
            Buffer(kind, dtype, prod(shape), scope), flatten([Index.of(loop) for loop in tile], shape)
        )

    def _open_and_close(self, start: int, total: Load, first: tuple[Literal]) -> tuple[Block, Block]:
        """What sets the accumulators up before the innermost reduction loops, and empties them after."""
        outer = [(Index.of(loop), -1) for loop in self.loops[self.block_at : start] if loop.is_reduction]
        is_first = (Index.combine(outer) if self.init_at is None else Index.of(-1),)
        reset = self._over(start, Store(total.buffer, total.index, first), with_lanes=True)
        if self.loops[-1].is_reduction and self.kinds[self.loops[-1]] is LoopKind.VECTORIZED:
            fold = Store(self.buffer, self.index, (total,), self.stage.definition.combiner)
            begin = guarded(is_first, self._over(start, Store(self.buffer, self.index, first)))
            return reset, begin + self._over(start, fold, with_lanes=True)
        resume = self._over(start, Store(total.buffer, total.index, (Load(self.buffer, self.index),)))
        return guarded(is_first, reset, resume), self._over(start, Store(self.buffer, self.index, (total,)))

    def _tile_loops(self, start: int, with_lanes: bool) -> list[IterDomain]:
        return [
            loop
            for loop in self.loops[start:]
            if not loop.is_reduction or (with_lanes and self.kinds[loop] is LoopKind.VECTORIZED)
        ]

    def _over(self, start: int, store: Store, with_lanes: bool = False) -> Block:
        """A store for each element that the loops from `start` inward update."""
        loops = self._tile_loops(start, with_lanes)
        reductions = {loop for loop in self.loops if loop.is_reduction}
        guards = [g for g in self.guards if g.domains.isdisjoint(reductions)]
        return self._nest(loops, 0, self._levels(guards, loops), (store,), {}, guests=False)

    def _levels(
        self, guards: Sequence[Index], loops: Sequence[IterDomain] | None = None
    ) -> dict[int, list[Index]]:
        """Guards by the position of the innermost loop that they depend on; -1 if there is none."""
        levels: dict[int, list[Index]] = {}
        for guard in guards:
            used = [
                i for i, loop in enumerate(self.loops if loops is None else loops) if loop in guard.domains
            ]
            levels.setdefault(max(used, default=-1), []).append(guard)
        return levels

    def _wrap(self, inside: int, levels: dict[int, list[Index]], body: Block, around: Surroundings) -> Block:
        """Put all but the last `inside` loops around a body."""
        body = self._nest(self.loops[: len(self.loops) - inside], 0, levels, body, around, guests=True)
        return guarded(tuple(levels.get(-1, ())), body)

    def _nest(
        self,
        loops: Sequence[IterDomain],
        first_level: int,
        levels: dict[int, list[Index]],
        body: Block,
        around: Surroundings,
        guests: bool,
    ) -> Block:
        for level, loop in reversed(list(enumerate(loops, first_level))):
            attached = (
                sorted(self.state.attach_map.stages_at(loop), key=self.state.stages.index) if guests else []
            )
            rings = [
                each for each in attached if isinstance(each.storage, Box) and each.storage.folded is not None
            ]
            computed = [each for guest in attached for each in self._guest(guest)]
            body = self._allocating([each for each in attached if each not in rings], (*computed, *body))
            body = guarded(tuple(levels.get(level, ())), body)
            if loop.extent > 1:
                kind = self.kinds[loop]
                digits = digits_of(self.state, loop, self.guards) if kind is LoopKind.PARALLEL else ()
                kind = LoopKind.SERIAL if kind is LoopKind.SLIDING else kind
                body = (For(loop, kind, body, self.item, digits=digits),)
            body = self._allocating(rings, body)
            body = _surrounded(body, around, level)
        return body

    def _allocating(self, stages: Sequence[Stage], body: Block) -> Block:
        return (Allocate(tuple(self.buffers.of[each.tensor] for each in stages), body),) if stages else body


def _surrounded(body: Block, around: Surroundings, level: int) -> Block:
    for surround in around.get(level, ()):
        body = surround(body)
    return body
