"""Tiles shaped by the hardware: registers innermost, then blocks for the caches and the threads."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from ray_msched.ir.domain import IterDomain
from ray_msched.ir.dtypes import itemsize
from ray_msched.ir.index import Division, Index
from ray_msched.ir.tensor import Previous
from ray_msched.schedule import LoopRef, Schedule, StageRef
from ray_msched.schedule.primitives.placement import Location
from ray_msched.schedule.tiles import lanes_of
from ray_msched.space import notes
from ray_msched.space.patterns import Pattern, Walk, fuse_epilogue, is_minor, loop_refs, straighten, volume
from ray_msched.space.protocols import UsesContext
from ray_msched.space.rules.register_tiles import register_tiles

_LARGEST_WHOLE_COPY = 6 << 20  # in bytes, of an operand that could be packed one matrix at a time
_LONG_REDUCTION = 256
_MOST_BLOCKED_LOOPS = 4
_REUSE_WORTH_WIDENING = 64
_TRANSPOSE_TILES = (32, 16, 64, 128)


class _Blocking(NamedTuple):
    """Which reduction loop is cut into blocks, and whether the ones before it go outside the block too."""

    position: int
    hoists_others: bool = False


class MultiLevelTiling(UsesContext):
    """Gives a reduction this nest, whose sizes, orders and packing places are decisions:

        blocks of the output                    (threads share these)
          blocks of the reduction               (in the forks that have them)
            tiles of a block
              the reduction
                rows × vectors, in registers

    It also cuts a transposing copy into tiles.
    """

    def apply(self, sch: Schedule, stage: StageRef) -> list[Schedule]:
        own = sch.get(stage)
        pattern = Pattern(sch.state, own)
        if pattern.is_marked or not pattern.spatial or own.init_loop is not None:
            return [sch]
        if not own.is_reduction:
            if sch.state.is_output(own) and not own.is_transformed:
                _tile_transpose(sch, stage, pattern)
            return [sch]
        pattern = straighten(sch, stage)
        lanes = lanes_of(own, self.context.target)
        if is_minor(sch.state, own) or notes.SLIDE in own.annotations:
            _tile_plainly(sch, stage, pattern, lanes)
            return [sch]
        if own.definition.index_sources and not any(
            pattern.is_reused_along(read)
            for read in pattern.reads
            if None not in own.definition.reads_of(read.tensor)[0].indices
            and read.moves_with(pattern.spatial[-1])
        ):
            # Rows that data picks have nothing in common, so each is taken by itself, as whole as can be.
            _tile_plainly(sch, stage, pattern, 2 * lanes)
            return [sch]
        plans = [
            (vector, blocking) for vector in _vector_loops(pattern, lanes) for blocking in _blockings(pattern)
        ]
        forks = [sch, *(sch.copy() for _ in plans[1:])]
        for fork, (vector, blocking) in zip(forks, plans, strict=True):
            self._tile(fork, stage, lanes, vector, blocking)
        return forks

    def _tile(
        self, sch: Schedule, stage: StageRef, lanes: int, along: int, blocking: _Blocking | None
    ) -> None:
        pattern, refs = Pattern(sch.state, sch.get(stage)), loop_refs(sch, stage)
        vector = pattern.spatial[along]
        row = pattern.row_loop(vector)
        operands = [
            (row is not None and read.moves_with(row), read.moves_with(vector)) for read in pattern.reads
        ]
        tiles = register_tiles(self.context.target, lanes, row.extent if row else 1, vector.extent, operands)
        height, width = sch.sample_categorical(list(tiles), list(tiles.values()), decision=0)
        registers = []
        for loop, size in ((row, height), (vector, width)):
            if loop is not None:
                refs[loop], inner = sch.split(refs[loop], [None, size])
                registers.append(inner)

        blocked = sorted(pattern.spatial, key=lambda loop: (loop in (row, vector), loop.extent))
        blocks, within = [], []
        for loop in pattern.spatial:
            if loop in blocked[-_MOST_BLOCKED_LOOPS:]:
                refs[loop], inner = sch.split(refs[loop], sch.sample_tile(refs[loop]))
                within.append(inner)
            blocks.append(refs[loop])
        if len(blocks) > 1:
            blocks, within = sch.sample_order(blocks), sch.sample_order(within)

        outer_steps: list[LoopRef] = []
        steps = [refs[loop] for loop in pattern.reduction]
        if blocking:
            cut = steps[blocking.position]
            outer, steps[blocking.position] = sch.split(cut, sch.sample_tile(cut))
            hoisted = blocking.position if blocking.hoists_others else 0
            outer_steps, steps = [*steps[:hoisted], outer], steps[hoisted:]
        units = [
            [refs[loop] for loop in pattern.unit_loops if loop.is_reduction == kind] for kind in (False, True)
        ]
        sch.reorder(*units[0], *blocks, *outer_steps, *within, *units[1], *steps, *registers)
        if row:
            sch.unroll(registers[0])
        sch.vectorize(registers[-1])
        fuse_epilogue(sch, stage, blocks[-1] if blocking else within[-1])
        _offer_packing(sch, stage, pattern, vector, self.context.target.threads)


def _tile_plainly(sch: Schedule, stage: StageRef, pattern: Pattern, lanes: int) -> None:
    vector, refs = pattern.spatial[_vector_loops(pattern, lanes)[0]], loop_refs(sch, stage)
    refs[vector], inner = sch.split(refs[vector], [None, min(vector.extent, 4 * lanes)])
    loops = sorted(pattern.unit_loops + pattern.loops, key=lambda loop: loop.is_reduction)
    sch.reorder(*(refs[loop] for loop in loops), inner)
    sch.vectorize(inner)


def _vector_loops(pattern: Pattern, lanes: int) -> list[int]:
    """The spatial loops, by position, that vectors might run along."""
    best = max(pattern.spatial, key=pattern.contiguity)
    options = [best, max(pattern.spatial, key=lambda loop: pattern.contiguity(loop)[1:])]
    wastes_lanes = best.extent % lanes and best.extent < 8 * lanes
    slides = any(
        read.offset.stride(best) != 0 and read.offset.stride(step) == 1
        for read in pattern.reads
        for step in pattern.reduction[-1:]
        if len(pattern.reduction) > 1
    )
    if wastes_lanes or slides:
        options.append(max(pattern.spatial, key=lambda loop: (loop is not best, loop.extent)))
    return [pattern.spatial.index(loop) for loop in dict.fromkeys(options)]


def _blockings(pattern: Pattern) -> list[_Blocking | None]:
    if volume(pattern.reduction) < _LONG_REDUCTION:
        return [None]
    longest = max(range(len(pattern.reduction)), key=lambda position: pattern.reduction[position].extent)
    if longest == 0 or pattern.reduction[longest].extent < 64:
        return [None, _Blocking(0)]
    return [None, _Blocking(longest), _Blocking(longest, hoists_others=True)]


def _offer_packing(
    sch: Schedule, stage: StageRef, pattern: Pattern, vector: IterDomain, threads: int
) -> None:
    """A copy, which the search may inline away, of each reused operand that is a vector or narrow."""
    state = sch.state
    constants = {each.tensor for each in state.constant_stages()}
    for read in pattern.reads:
        tensor, definition = read.tensor, sch.get(stage).definition
        accesses = definition.reads_of(tensor)
        is_fixed = tensor.constant or tensor in constants  # RewriteLayout packs these ahead of the call
        is_placed = tensor in state.writers and state.writers[tensor].storage is not None
        is_plain = len(accesses) == 1 and accesses[0].affine_indices is not None and 0 not in tensor.capacity
        if is_placed or not is_plain or isinstance(tensor, Previous) or not pattern.is_reused_along(read):
            continue
        if is_fixed:
            if (
                definition.working_type(tensor) != tensor.dtype
                and notes.WIDEN not in sch.get(stage).annotations
            ):
                is_reused = volume(pattern.is_reused_along(read)) >= _REUSE_WORTH_WIDENING
                sch.annotate(stage, sch.sample_categorical([0, 1], decision=int(is_reused)), key=notes.WIDEN)
            continue
        if not read.moves_with(vector):
            if definition.working_type(tensor) != tensor.dtype:
                sch.cache_read(stage, tensor)  # converted once, on vectors; RandomComputeLocation places it
        elif definition.working_type(tensor) != tensor.dtype or not _is_in_panels(read, pattern, vector):
            cache = sch.cache_read(stage, tensor)
            sch.annotate(cache, 1, key=notes.PACK)
            is_large = prod(tensor.capacity) * itemsize(tensor.dtype) > _LARGEST_WHOLE_COPY
            place = _batch_depth(sch, stage, threads) if is_large else int(Location.ROOT)
            if place != Location.ROOT:
                sch.annotate(cache, 1, key=notes.IN_PARTS)
            sch.compute_at(cache, sch.sample_compute_location(cache, decision=place))


def _batch_depth(sch: Schedule, stage: StageRef, threads: int) -> int:
    """The first loop with a matrix of its own for each thread, or else the root."""
    pattern, matrices = Pattern(sch.state, sch.get(stage)), 1
    for depth, loop in enumerate(sch.state.outer_loops(sch.get(stage)) + sch.get(stage).loops):
        if loop.extent > 1 and not all(each.moves_with(loop) for each in (pattern.write, *pattern.reads)):
            break
        if (matrices := matrices * loop.extent) >= max(threads, 2):
            return depth
    return int(Location.ROOT)


def _is_in_panels(read: Walk, pattern: Pattern, vector: IterDomain) -> bool:
    """Whether it is stored as packing would store it: in strips, with the next step's row straight after."""
    strips = [atom for atom in read.offset.terms if isinstance(atom, Division) and atom.remainder]
    step = read.offset.stride(pattern.reduction[-1]) if pattern.reduction else None
    return any(each.operand == Index.of(vector) and each.divisor == step for each in strips)


def _tile_transpose(sch: Schedule, stage: StageRef, pattern: Pattern) -> None:
    written = pattern.spatial[-1]
    across = [
        loop
        for read in pattern.reads
        for loop in pattern.spatial[:-1]
        if read.offset.stride(loop) == 1 and (read.offset.stride(written) or 0) > 1
    ]
    if across:
        refs, inner = loop_refs(sch, stage), []
        for loop in (across[0], written):
            sizes = dict.fromkeys(min(size, loop.extent) for size in _TRANSPOSE_TILES)
            refs[loop], piece = sch.split(refs[loop], [None, sch.sample_categorical(list(sizes), decision=0)])
            inner.append(piece)
        sch.reorder(*refs.values(), *inner)
