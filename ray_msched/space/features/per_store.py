"""One row of features for each store. cost_models/features.py names the columns."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import chain
from math import isclose, prod
from typing import NamedTuple

import numpy as np

from cost_models.features import BUFFER_SLOTS, FEATURE_NAMES, PLAIN_FEATURES
from ray_msched.ir import dtypes
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.tensor import Tensor
from ray_msched.schedule.primitives.windows import computed_share
from ray_msched.schedule.state import PREFETCH, Box, LoopKind, LoopOrder, Stage, State
from ray_msched.schedule.tiles import lanes_of
from ray_msched.space import costs
from ray_msched.space.candidate import MeasureCandidate
from ray_msched.space.features.gpu import gpu_rows
from ray_msched.space.features.irregular import divided_reads, tests_in_tile
from ray_msched.space.features.summary import Summary, summarise
from ray_msched.space.features.tile import Tile
from ray_msched.space.features.traffic import Footprint, LoopSteps, Moves, Steps, traffic
from ray_msched.space.patterns import volume
from ray_msched.space.protocols import PartContext
from ray_msched.target import GpuTarget, Target

_IS_PLAIN = np.array([name in PLAIN_FEATURES for name in FEATURE_NAMES])
_NO_GPU = (0.0,) * (FEATURE_NAMES.index("lanes") - FEATURE_NAMES.index("is_gpu"))
_NO_BUFFER = (0.0,) * 6


class _Whole(NamedTuple):
    """What all the rows of a candidate share."""

    stores: int
    input_bytes: int
    is_cold: bool
    pieces: dict[Tensor, float]
    """For what a call has computed so far outside any loop, into how many stretches the threads cut it."""


class _Memory(NamedTuple):
    """What one store moves between caches, and between cores."""

    cycles: float
    buffers: list[tuple[float, ...]]
    l1_set: float
    l2_set: float
    exchanged: float
    foreign: float
    pieces: float
    """Into how many stretches the threads cut its result."""


class PerStoreFeature:
    """The default extractor: work, tile shape, cache traffic and threads, and a roofline estimate."""

    def extract_from(self, context: PartContext, candidates: Sequence[MeasureCandidate]) -> list[np.ndarray]:
        return [store_features(candidate.sch.state, context.target) for candidate in candidates]


def store_features(state: State, target: Target) -> np.ndarray:
    """Stores of constants have no row, since they are not part of a call."""
    if isinstance(target, GpuTarget):
        rows = gpu_rows(state, target)
    else:
        steps, constants = LoopSteps(state), state.constant_stages()
        stages = [stage for stage in state.stages if stage not in constants]
        whole = _Whole(
            len(stages),
            sum(prod(each.capacity) * dtypes.itemsize(each.dtype) for each in state.dag.inputs),
            any(stage.annotations.get(PREFETCH) for stage in state.stages),
            {},
        )
        rows = [_row(state, stage, target, steps, whole) for stage in stages]
    values = np.array(rows or [[0.0] * len(FEATURE_NAMES)], dtype=np.float32)
    return np.where(_IS_PLAIN, values, np.log2(values + 1))


def _row(state: State, stage: Stage, target: Target, steps: LoopSteps, whole: _Whole) -> list[float]:
    definition, kinds = stage.definition, state.kinds
    lanes = lanes_of(stage, target)
    summary = definition.remember(lanes, partial(summarise, lanes=lanes))
    outer = state.outer_loops(stage)
    nest = outer + stage.loops
    parts = steps.parts.get(nest[0]) if nest else None
    loops = [loop for loop in reversed(nest[1:] if parts else nest) if loop.extent > 1] + (parts or [])[::-1]
    unrolled = {loop for loop in stage.loops if kinds.get(loop) is LoopKind.UNROLLED}
    axes = [steps.of_index(index) for index in stage.point]
    footprints = _footprints(state, stage, summary, steps, axes, loops, unrolled)

    # Work. Tails and clipped regions make the loops promise more iterations than they run.
    promised, needed, outer_iterations = volume(nest), volume(definition.all_axes), volume(outer)
    promised = round(promised * computed_share(state, stage))
    is_exact = stage.storage is None or (type(stage.storage) is LoopOrder and stage.is_reduction)
    run = min(promised, needed) if is_exact or promised < 1.3 * needed else promised
    iterations = run * summary.density

    tile = Tile(stage, loops, kinds, lanes, summary, footprints)
    compute, overhead = tile.cycles(iterations, target.vector_registers)
    edges = tile.edge_slowdown(stage, state.uses)
    compute *= 1 + edges
    overhead += costs.LOOP_ENTRY * outer_iterations

    jobs = nest[0].extent if parts else 1
    shared = parts[0] if parts else None
    memory = _memory(state, target, summary, footprints, _repeats(iterations, loops), shared, jobs, whole)
    shared_lines = 0.0
    if parts and not footprints[0].is_aligned:
        shared_lines = memory.pieces * (volume(definition.reduce_axes) / (tile.length or 1))
    if not outer:
        whole.pieces[summary.operands[0].tensor] = memory.pieces
    overhead += memory.exchanged * costs.FROM_OTHER_CORE

    # The slowest thread sets the time. With few jobs it has more than its share of whole blocks.
    share = min(
        1.0,
        -(-jobs // target.threads) / jobs * (promised / run) ** (target.threads / (target.threads + jobs)),
    )
    return [
        compute * share,
        (memory.cycles + shared_lines * costs.SHARED_LINE) * share,
        overhead * share + (costs.FORK / len(steps.parts) + costs.BARRIER if parts and not outer else 0),
        iterations,
        summary.cheap_ops,
        summary.costly_ops,
        summary.conditions,
        run / needed,
        stage.is_reduction,
        tile.vector.extent if tile.vector else 0,
        tile.width / (tile.vectors * lanes),
        tile.rows,
        tile.vectors,
        tile.loads,
        tile.gathers,
        tile.rows * tile.vectors if tile.length else 0,
        tile.length,
        tile.rows * tile.vectors * tile.steps,
        tile.inner_extent,
        len(stage.guards),
        1 - run / promised,
        len(loops),
        outer_iterations,
        jobs,
        1 / (share * target.threads),
        0 if state.is_output(stage) else footprints[0].bytes,
        memory.l1_set,
        memory.l2_set,
        *chain.from_iterable(memory.buffers),
        target.threads,
        target.vector_bytes,
        target.vector_registers,
        target.l1_bytes,
        target.l2_bytes,
        edges,
        tile.steps,
        tile.misaligned,
        tile.is_resumed,
        memory.exchanged,
        shared_lines,
        *_NO_GPU,
        lanes,
        min(operand.item for operand in summary.operands),
        summary.vector_cycles,
        sum(operand.reads for operand in summary.operands[1:]),
        summary.conversions,
        summary.indirect_reads,
        tile.spills(target.vector_registers),
        memory.foreign,
        max(
            room / touched
            for each in footprints
            for room, touched in zip(each.room, each.levels, strict=True)
        ),
        max((each.step_bytes(tile.serial) for each in footprints[1:]), default=0),
        tile.stores,
        len(steps.parts),
        volume(tile.unrolled) * tile.vectors * (summary.cheap_ops + summary.costly_ops + 1),
        compute * tile.rows * tile.width / max(iterations, 1),
        *divided_reads(summary, axes, tile),
        *tests_in_tile(definition, axes, tile),
        whole.stores,
        whole.input_bytes,
        summary.uses_dot_products,
        bool(tile.vector and tile.vector.is_reduction),
        state.is_output(stage),
        bool(outer),
        isinstance(stage.storage, Box) and stage.storage.folded is not None,
        definition.is_sequential,
        whole.is_cold,
    ]


def _repeats(iterations: float, loops: Sequence[IterDomain]) -> list[float]:
    """How often the body runs, and then each loop from the innermost outward."""
    repeats = [iterations]
    for loop in loops:
        repeats.append(repeats[-1] / loop.extent if repeats[-1] > loop.extent else 1.0)
    return repeats


def _memory(
    state: State,
    target: Target,
    summary: Summary,
    footprints: list[Footprint],
    repeats: list[float],
    shared: IterDomain | None,
    jobs: int,
    whole: _Whole,
) -> _Memory:
    """`shared` is the outermost loop that threads share."""
    claimed = [sum(level) for level in zip(*[each.room for each in footprints], strict=True)]
    from_l2, l1_set = traffic(footprints, claimed, repeats, costs.USABLE_L1 * target.l1_bytes)
    from_l3, l2_set = traffic(footprints, claimed, repeats, costs.USABLE_L2 * target.l2_bytes)
    cycles = exchanged = foreign = 0.0
    pieces = [each.pieces(shared, target.threads) if shared is not None else 1.0 for each in footprints]
    buffers: list[tuple[float, ...]] = []
    for position, (operand, each) in enumerate(zip(summary.operands, footprints, strict=True)):
        near, far, writer = from_l2[position], from_l3[position], state.writers.get(operand.tensor)
        if writer and state.attach_map.loop_of(writer) is not None:
            # A thread's own small buffer stays in its cache, whichever stage wrote it.
            near *= each.bytes > target.l1_bytes / 2
            far *= each.bytes > target.l2_bytes / 2
        elif position and operand.tensor in whole.pieces:
            exchanged += each.bytes * (jobs > 1)
            is_cut_alike = isclose(pieces[position], whole.pieces[operand.tensor], rel_tol=0.25)
            foreign += 0 if is_cut_alike else each.bytes * (0.5 if pieces[position] else 1)
        cycles += costs.memory_cycles(
            near, far, each.run_bytes if each.run_bytes < each.bytes else None, not position
        )
        accesses = repeats[0] * operand.item / each.levels[-1]
        buffers.append((each.bytes, accesses, each.stride, each.run_bytes, near, far))
    buffers[1:] = sorted(buffers[1:], key=lambda columns: (columns[2] == 0, -columns[4]))
    buffers += [_NO_BUFFER] * (BUFFER_SLOTS - len(buffers))
    return _Memory(cycles, buffers[:BUFFER_SLOTS], l1_set, l2_set, exchanged, foreign, pieces[0])


def _footprints(
    state: State,
    stage: Stage,
    summary: Summary,
    steps: LoopSteps,
    axes: list[Steps],
    loops: list[IterDomain],
    unrolled: set[IterDomain],
) -> list[Footprint]:
    footprints = []
    for operand in summary.operands:
        writer = state.writers.get(operand.tensor)
        storage = writer.storage if writer else None
        moves: Moves = {}
        if isinstance(storage, LoopOrder):
            for dim, cell in enumerate(storage.writer if writer is stage else storage.reader):
                for loop, step in steps.of(cell):
                    moves.setdefault(loop, []).append((dim, step))
        else:
            for axis, dim, scale, divisor in operand.terms:
                for loop, step in axes[axis]:
                    if divisor == 1 or step * loop.extent > divisor:
                        moves.setdefault(loop, []).append((dim, step * scale / divisor))
        shape = storage.shape if isinstance(storage, Box | LoopOrder) else operand.tensor.capacity
        is_aligned = writer is not None and not state.is_output(writer)  # a caller's arrays need not be
        footprints.append(Footprint(moves, shape, operand.item, is_aligned, loops, unrolled))
    return footprints
