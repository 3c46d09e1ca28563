"""One row of features for each store. cost_models/features.py names the columns."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from cost_models.features import BUFFER_SLOTS, FEATURE_NAMES
from ray_msched.ir.domain import IterDomain
from ray_msched.schedule.state import Box, LoopKind, LoopOrder, Stage, State
from ray_msched.schedule.tiles import accumulator_start, strip_width
from ray_msched.space.costs import step_cycles
from ray_msched.space.features.summary import Summary, summarise
from ray_msched.space.features.traffic import Footprint, LoopSteps, Moves, traffic
from ray_msched.space.patterns import volume
from ray_msched.target import Target

if TYPE_CHECKING:
    from ray_msched.space.candidate import MeasureCandidate
    from ray_msched.space.context import TuneContext

_IS_PLAIN = np.array(
    [name in ("is_reduction", "lane_use", "tail_waste", "thread_use") for name in FEATURE_NAMES]
)
_USABLE_CACHE = 0.8
_L2_BYTES_PER_CYCLE = 26
_L3_BYTES_PER_CYCLE = 14
_SHORT_RUN_BYTES = 256  # a prefetcher needs a few lines to get going
_FORK_CYCLES = 2500
_LOOP_CYCLES = 3


class PerStoreFeature:
    """The default extractor: work, tile shape, cache traffic and threads, and a roofline estimate."""

    def extract_from(self, context: TuneContext, candidates: Sequence[MeasureCandidate]) -> list[np.ndarray]:
        return [store_features(candidate.sch.state, context.target) for candidate in candidates]


def store_features(state: State, target: Target) -> np.ndarray:
    """Stores of constants have no row, since they are not part of a call."""
    steps, constants = LoopSteps(state), state.constant_stages()
    rows = [_row(state, stage, target, steps) for stage in state.stages if stage not in constants]
    values = np.array(rows or [[0.0] * len(FEATURE_NAMES)], dtype=np.float32)
    return np.where(_IS_PLAIN, values, np.log2(values + 1))


def _row(state: State, stage: Stage, target: Target, steps: LoopSteps) -> list[float]:
    definition, kinds = stage.definition, state.kinds
    lanes = target.vector_bytes // definition.widest_item
    summary = definition.remember(lanes, partial(summarise, lanes=lanes))
    outer = state.outer_loops(stage)
    nest = outer + stage.loops
    parts = steps.parts.get(nest[0]) if nest else None
    loops = [loop for loop in reversed(nest[1:] if parts else nest) if loop.extent > 1] + (parts or [])[::-1]
    unrolled = {loop for loop in stage.loops if kinds.get(loop) is LoopKind.UNROLLED}
    footprints = _footprints(state, stage, summary, steps, loops, unrolled)

    # Work. Tails and clipped regions make the loops promise more iterations than they run.
    promised, needed, outer_iterations = volume(nest), volume(definition.all_axes), volume(outer)
    is_exact = stage.storage is None or (type(stage.storage) is LoopOrder and stage.is_reduction)
    run = min(promised, needed) if is_exact or promised < 1.3 * needed else promised
    iterations = run * summary.density

    # The straight-line tile, and the serial loop around it.
    vector = loops[0] if loops and kinds.get(loops[0]) is LoopKind.VECTORIZED else None
    width = strip_width(vector, lanes) if vector else 1
    vectors = -(-width // lanes)
    tile = []
    inner = 1.0 if vector is None else vector.extent / width
    for loop in loops[1:] if vector else loops:
        if inner > 1:
            break
        if loop in unrolled:
            tile.append(loop)
        else:
            inner = loop.extent
    copies = volume(tile)
    unrolled_steps = volume([loop for loop in tile if loop.is_reduction])
    rows = copies // unrolled_steps
    start = accumulator_start(stage.loops, kinds, lanes) if stage.is_reduction else None
    length = 0 if start is None else volume([loop for loop in stage.loops[start:] if loop.is_reduction])

    loads = gathers = held = 0.0
    for operand, footprint in zip(summary.operands[1:], footprints[1:], strict=True):
        count = operand.reads * volume([loop for loop in tile if loop in footprint.moves]) / unrolled_steps
        if vector and footprint.stride:
            held += vectors if count < rows else 0
            count *= vectors
            gathers += count if footprint.stride != 1 else 0
        loads += count
    statements = rows * vectors
    partial_store = 6 * rows if vector and width % lanes else 0
    store = statements * (lanes if vector and footprints[0].stride > 1 else 1) + partial_store
    arithmetic = statements * (summary.vector_cycles if vector else summary.scalar_cycles)
    if summary.conditions:
        arithmetic *= 1.15
    spills = max(0, statements + held + 1 - target.vector_registers) if length else 0
    step = step_cycles(arithmetic + gathers * lanes * 0.5, loads + gathers * lanes + 3 * spills, length > 0)
    if not length:
        step = max(step, store * (2 if stage.is_reduction else 1))
    passes = iterations / (rows * width)
    compute = passes * step
    if vector and vector.extent > width and vector.extent % width:
        compute += iterations / vector.extent * (step + 6)

    overhead = (
        _LOOP_CYCLES * (passes / unrolled_steps / inner + outer_iterations) + passes / unrolled_steps * 0.5
    )
    if length:
        folds = 12 * rows if vector and vector.is_reduction else 0
        is_resumed = any(loop.is_reduction and loop.extent > 1 for loop in stage.loops[:start])
        tiles = iterations * (width if folds else 1) / (rows * width * length)
        overhead += tiles * (8 + folds + store * (1.5 if is_resumed else 0.7))

    # Memory. A thread's own small buffer stays in its cache, whoever wrote it.
    totals = [sum(level) for level in zip(*(each.levels for each in footprints), strict=True)]
    repeats = [iterations]
    for loop in loops:
        repeats.append(max(1.0, repeats[-1] / loop.extent))
    jobs = nest[0].extent if parts else 1
    threads = min(jobs, target.threads)
    from_l2, l1_set = traffic(footprints, totals, repeats, _USABLE_CACHE * target.l1_bytes)
    from_l3, l2_set = traffic(footprints, totals, repeats, _USABLE_CACHE * target.l2_bytes)
    memory = 0.0
    buffers = []
    for position, (operand, footprint) in enumerate(zip(summary.operands, footprints, strict=True)):
        writer = state.writers.get(operand.tensor)
        if writer and state.attach_map.loop_of(writer) is not None:
            from_l2[position] *= footprint.bytes > target.l1_bytes / 2
            from_l3[position] *= footprint.bytes > target.l2_bytes / 2
        elif writer and position and threads > 1:
            from_l3[position] = max(from_l3[position], footprint.bytes)  # another core wrote part of it
        cost = from_l2[position] / _L2_BYTES_PER_CYCLE + from_l3[position] / _L3_BYTES_PER_CYCLE
        is_scattered = footprint.run_bytes < min(_SHORT_RUN_BYTES, footprint.bytes)
        memory += cost * (2 if is_scattered else 1)
        accesses = iterations / max(1.0, footprint.levels[-1] / operand.item)
        buffers.append(
            (
                footprint.bytes,
                accesses,
                footprint.stride,
                footprint.run_bytes,
                from_l2[position],
                from_l3[position],
            )
        )
    buffers[1:] = sorted(buffers[1:], key=lambda columns: (columns[2] == 0, -columns[4]))
    buffers += [(0, 0, 0, 0, 0, 0)] * (BUFFER_SLOTS - len(buffers))

    # The slowest thread sets the time, and it has more than its share of whole blocks.
    share = min(1.0, -(-jobs // target.threads) / jobs * (promised / run) ** 0.5)
    fork = _FORK_CYCLES if parts and not outer else 0
    return [
        compute * share,
        memory * share,
        overhead * share + fork,
        iterations,
        summary.cheap_ops,
        summary.costly_ops,
        summary.conditions,
        run / needed,
        stage.is_reduction,
        vector.extent if vector else 0,
        width / (vectors * lanes),
        rows,
        vectors,
        loads,
        gathers,
        statements if length else 0,
        length,
        copies * vectors,
        inner,
        len(stage.guards),
        1 - run / promised,
        len(loops),
        outer_iterations,
        jobs,
        1 / (share * target.threads),
        footprints[0].bytes if stage.storage is not None or not state.is_output(stage) else 0,
        l1_set,
        l2_set,
        *(value for columns in buffers[:BUFFER_SLOTS] for value in columns),
        target.threads,
        target.vector_bytes,
        target.vector_registers,
        target.l1_bytes,
        target.l2_bytes,
    ]


def _footprints(
    state: State,
    stage: Stage,
    summary: Summary,
    steps: LoopSteps,
    loops: list[IterDomain],
    unrolled: set[IterDomain],
) -> list[Footprint]:
    axes = [steps.of_index(index) for index in stage.point]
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
        shape = storage.shape if isinstance(storage, Box | LoopOrder) else operand.tensor.shape
        footprints.append(Footprint(moves, shape, operand.item, loops, unrolled))
    return footprints
