"""A GPU's rows of features, with an estimate from published rates. It ranks; measurements decide."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from math import prod

from cost_models.features import FEATURE_NAMES
from ray_msched.ir import dtypes
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.index import ZERO, Division, Index, flatten
from ray_msched.schedule.launch import Demand, demands, reducing_threads, virtual_threads
from ray_msched.schedule.state import THREAD_KINDS, LoopKind, Stage, State
from ray_msched.space.features import warp
from ray_msched.space.features.summary import summarise
from ray_msched.space.patterns import volume
from ray_msched.target import GpuTarget
from ray_msched.target.gpu_kinds import REGISTERS, WARP

# Cycles, and what one multiprocessor does in a cycle.
_LAUNCH, _LATENCY, _BARRIER = 4000, 500, 30
_SCHEDULERS, _RESIDENT_BLOCKS = 4, 32
_L2_BYTES, _MEMORY_BYTES = 32, 12
_COSTLY_INSTRUCTIONS, _DIVISION_INSTRUCTIONS = 12, 4
_MMA_CYCLES_PER_TERM = 1 / 10  # 2,048 multiply-adds, or 64 for each lane, keep a scheduler some 6 cycles
_LOADS_IN_FLIGHT = 4
_BASE_REGISTERS = 24

_IN_REGISTERS = (LoopKind.UNROLLED, LoopKind.VECTORIZED, LoopKind.VTHREAD, LoopKind.TENSORIZED)
_BOUND = (LoopKind.BLOCK, LoopKind.PARALLEL, LoopKind.THREAD)


def gpu_rows(state: State, target: GpuTarget) -> list[list[float]]:
    constants, rows = state.constant_stages(), []
    for root, demand in demands(state).items():
        if root not in constants:
            kernel = _kernel_features(state, demand, target)
            named = (kernel | _store_features(state, stage, kernel) for stage in demand.stages)
            rows += [[row.get(name, 0.0) for name in FEATURE_NAMES] for row in named]
    return rows


def registers_of(state: State, demand: Demand) -> int:
    """About how many each thread needs: its accumulators, and operands to feed them."""
    largest = 1
    for stage in demand.stages:
        if stage.is_reduction:
            tile = [loop for loop in _own_nest(state, stage) if state.kind(loop) in _IN_REGISTERS]
            words = -(-dtypes.itemsize(stage.tensor.dtype) // 4)
            largest = max(largest, words * volume([loop for loop in tile if not loop.is_reduction]))
    return _BASE_REGISTERS + largest + int(4 * largest**0.5)


def _kernel_features(state: State, demand: Demand, target: GpuTarget) -> dict[str, float]:
    warps, registers = -(-demand.threads // WARP), registers_of(state, demand)
    turns = -(-demand.blocks // target.multiprocessors)
    limits = (
        target.resident_threads // (warps * WARP),
        REGISTERS // (registers * warps * WARP),
        target.shared_bytes // max(demand.shared_bytes, 1),
    )
    resident = max(1, min(turns, _RESIDENT_BLOCKS, *limits))
    return {
        "threads": target.multiprocessors,
        "vector_bytes": target.vector_bytes,
        "vector_registers": target.vector_registers,
        "l1_bytes": target.shared_bytes,
        "l2_bytes": target.l2_bytes,
        "parallel_extent": demand.blocks * demand.threads,
        "thread_use": demand.blocks / (turns * target.multiprocessors),
        "lane_use": demand.threads / (warps * WARP),
        "is_gpu": 1,
        "blocks": demand.blocks,
        "block_threads": demand.threads,
        "thread_registers": registers,
        "shared_bytes": demand.shared_bytes,
        "resident_warps": resident * warps,
        "waves": turns / resident,
    }


@dataclass
class _Traffic:
    """Of one warp, over its whole life."""

    instructions: float = 0
    wavefronts: float = 0
    least_wavefronts: float = 0
    sectors: float = 0
    useful_bytes: float = 0
    distinct_bytes: float = 0  # of the whole kernel
    global_loads: float = 0


def _store_features(state: State, stage: Stage, kernel: dict[str, float]) -> dict[str, float]:
    definition, nest = stage.definition, _own_nest(state, stage)
    summary = definition.remember(1, partial(summarise, lanes=1))
    steps = volume([loop for loop in nest if state.kind(loop) not in _BOUND]) * summary.density
    tile = [loop for loop in nest if state.kind(loop) in _IN_REGISTERS]
    threads = [loop for loop in nest if state.kind(loop) is LoopKind.THREAD]
    is_tensorized = any(state.kind(loop) is LoopKind.TENSORIZED for loop in stage.loops)
    traffic = _traffic(state, stage, steps, tile, threads, is_tensorized)

    turns = kernel["waves"] * kernel["resident_warps"] / -(-kernel["block_threads"] // WARP)
    warps = turns * -(-volume(threads) // WARP)  # that run this store on the busiest multiprocessor
    arithmetic = max(summary.cheap_ops, 1) + _COSTLY_INSTRUCTIONS * summary.costly_ops
    issued = steps * (_MMA_CYCLES_PER_TERM if is_tensorized else arithmetic) + traffic.instructions
    # With few warps, schedulers stand empty, or wait on their one warp's last instruction.
    busy = min(kernel["resident_warps"], _SCHEDULERS) / (1 + 2 / kernel["resident_warps"])
    compute = warps * ((issued / busy) ** 3 + traffic.wavefronts**3) ** (1 / 3)
    from_l2 = warps * traffic.sectors * warp.SECTOR / _L2_BYTES
    memory = max(from_l2, traffic.distinct_bytes / (kernel["threads"] * _MEMORY_BYTES))

    place, group = state.attach_map.loop_of(stage), reducing_threads(state, stage)
    depth = state.depths.get(place, 1) if place and state.is_shared(stage) else 1
    visits = volume([loop for loop in nest if loop not in stage.loops and state.kind(loop) not in _BOUND])
    waits = max(visits, traffic.global_loads / _LOADS_IN_FLIGHT) if traffic.global_loads else 0
    stalls = waits * _LATENCY / depth**2 + visits * _BARRIER * (
        state.is_shared(stage) + group.bit_length() - 1
    )
    promised, needed = volume(nest), volume(definition.all_axes)
    return {
        "compute_cycles": compute,
        "memory_cycles": memory / min(depth, 2),
        "overhead_cycles": kernel["waves"] * stalls + _LAUNCH * (place is None),
        "iterations": promised,
        "arithmetic_ops": summary.cheap_ops,
        "costly_ops": summary.costly_ops,
        "conditions": summary.conditions,
        "recomputation": promised / needed,
        "is_reduction": stage.is_reduction,
        "vector_extent": volume([loop for loop in tile if state.kind(loop) is LoopKind.VECTORIZED]),
        "tile_loads": traffic.instructions / max(steps, 1),
        "accumulators": stage.is_reduction * volume([loop for loop in tile if not loop.is_reduction]),
        "accumulation_length": volume([loop for loop in stage.loops if loop.is_reduction]) / group,
        "unrolled_statements": volume(tile),
        "tails": len(stage.guards),
        "tail_waste": 0 if state.is_shared(stage) else max(0, 1 - needed / promised),
        "loop_count": sum(loop.extent > 1 for loop in nest),
        "outer_iterations": visits,
        "allocation_bytes": prod(stage.storage_shape) * dtypes.itemsize(stage.tensor.dtype),
        "virtual_threads": virtual_threads(state, nest),
        "reducing_threads": group,
        "pipeline_depth": depth,
        "shared_wavefronts": traffic.wavefronts,
        "bank_conflicts": traffic.wavefronts / max(traffic.least_wavefronts, 1),
        "global_sectors": traffic.sectors,
        "coalescing": min(1, traffic.useful_bytes / max(traffic.sectors * warp.SECTOR, 1)),
        "uses_tensor_cores": is_tensorized,
    }


def _traffic(
    state: State,
    stage: Stage,
    steps: float,
    tile: list[IterDomain],
    threads: list[IterDomain],
    is_tensorized: bool,
) -> _Traffic:
    definition, total = stage.definition, _Traffic()
    point, lanes = state.resolved_point(stage), warp.first_warp(threads)
    vector = next((loop for loop in tile if state.kind(loop) is LoopKind.VECTORIZED), None)
    written = definition.axis_indices[: len(definition.axes)]
    for tensor, indices in ((stage.tensor, written), *definition.reads[:8]):
        writer = state.writers.get(tensor)
        is_shared = writer is not None and state.is_shared(writer)
        if writer and not is_shared and state.attach_map.loop_of(writer) is not None:
            continue
        shape, item = writer.storage_shape if writer else tensor.capacity, dtypes.itemsize(tensor.dtype)
        index = flatten([(each or ZERO).substitute(point) for each in indices], shape)
        repeats = [loop for loop in tile if loop not in index.domains]
        if writer is stage:
            repeats = [loop for loop in stage.loops if loop.is_reduction and loop not in threads]
        width = min(vector.extent, 16 // item) if vector and index.stride(vector) == 1 else 1
        addresses, size = [offset * item for offset in warp.offsets(index, lanes)], width * item
        count = steps / volume(repeats) / width
        if is_tensorized and writer is not stage:
            # Where a lane would read 32 elements, ldmatrix reads 4 matrices on the left, or 2 on the right.
            pitch = shape[-1] * item if shape else 0
            addresses, size = [row * pitch for row in range(8)], 16
            count /= 8 if index.domains & set(threads[-2:-1]) else 16
        total.instructions += count * (1 + _DIVISION_INSTRUCTIONS * _divisions(index, threads))
        if is_shared:
            total.wavefronts += count * warp.wavefronts(addresses, size)
            total.least_wavefronts += count * -(-len(set(addresses)) * size // 128)
        else:
            total.sectors += count * warp.sectors(addresses, size)
            total.useful_bytes += count * len(set(addresses)) * size
            total.distinct_bytes += prod(tensor.capacity) * item
            total.global_loads += count * (writer is not stage)
    return total


def _divisions(index: Index, threads: list[IterDomain]) -> int:
    """Those by a number that is no power of two, which each thread works out for itself."""
    return sum(
        isinstance(atom, Division)
        and atom.divisor.bit_count() > 1
        and bool(atom.dividend.domains & {*threads})
        for atom in index.terms
    )


def _own_nest(state: State, stage: Stage) -> list[IterDomain]:
    """The loops around a store, without the threads of any stage outside the shared one that it is in."""
    place = state.attach_map.loop_of(stage)
    if place is None:
        return stage.loops
    around = _own_nest(state, state.owner(place))
    around = around[: around.index(place) + 1]
    if state.is_shared(stage):
        around = [loop for loop in around if state.kind(loop) not in THREAD_KINDS]
    return around + stage.loops
