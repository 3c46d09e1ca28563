"""Lower a schedule, place its buffers, and print it."""

from __future__ import annotations

from collections.abc import Sequence

from ray_msched.codegen.c.module import emit_c
from ray_msched.codegen.cuda.lower import lower_for_gpu
from ray_msched.codegen.cuda.module import emit_cuda
from ray_msched.codegen.lower import Lowered, lower
from ray_msched.codegen.memory import MemoryPlan, plan_memory, plan_results
from ray_msched.codegen.program import ALIGNMENT, Argument, Band, Program
from ray_msched.ir.bands import limits_in
from ray_msched.ir.tensor import Tensor
from ray_msched.schedule import Schedule
from ray_msched.target import GpuTarget, Target


def generate(sch: Schedule, target: Target) -> Program:
    return generate_bands([sch], target)


def generate_bands(schedules: Sequence[Schedule], target: Target) -> Program:
    """One program from a schedule for each of some bands of a computation, the widest first."""
    dag = schedules[0].dag
    parts: list[tuple[Lowered, MemoryPlan]] = []
    bands, errors, packed = [], tuple[str, ...](), 0
    for sch in reversed(schedules):
        if isinstance(target, GpuTarget):
            lowered = lower_for_gpu(sch, target, errors)
            plan = plan_results(lowered.nests, lowered.arguments, packed)
        else:
            lowered = lower(sch, target, errors)
            plan = plan_memory(lowered, target.threads if lowered.is_parallel else 1, packed)
        parts.append((lowered, plan))
        errors, packed = lowered.index_errors, plan.packed_bytes
    status = ALIGNMENT if errors and target.kind == "cuda" else 0
    for sch, (_, plan) in zip(reversed(schedules), parts, strict=True):
        bands.append(Band(tuple(limits_in(sch.dag, dag).values()), plan.workspace_bytes + status))
    if isinstance(target, GpuTarget):
        source, launches = emit_cuda(parts, target)
    else:
        source, launches = emit_c(parts, bands, target.threads), ()
    return Program(
        source,
        target,
        tuple(map(_argument, dag.inputs)),
        tuple(map(_argument, dag.outputs)),
        workspace_bytes=max(band.workspace_bytes for band in bands),
        packed_bytes=packed,
        parallel=target.kind == "cpu" and any(lowered.is_parallel for lowered, _ in parts),
        index_errors=errors,
        launches=launches,
        packed_only=tuple(
            n for n in range(len(dag.inputs)) if not any(_is_read(lowered, n) for lowered, _ in parts)
        ),
        sizes=dag.sizes,
        bands=tuple(bands) if dag.sizes else (),
        tile_edges=tuple(_tile_edges(schedules, each.name) for each in dag.sizes),
    )


def _is_read(lowered: Lowered, argument: int) -> bool:
    return any(
        lowered.arguments[argument] in nest.shared_buffers for nest in lowered.nests if not nest.is_constant
    )


def _tile_edges(schedules: Sequence[Schedule], size: str) -> tuple[int, ...]:
    guards = (
        sch.state.resolve(guard) for sch in schedules for stage in sch.state.stages for guard in stage.guards
    )
    edges = {
        -scale
        for guard in guards
        if any(each.name == size for each in guard.sizes)
        for scale in guard.terms.values()
        if scale < -1
    }
    return tuple(sorted(edges))


def _argument(tensor: Tensor) -> Argument:
    return Argument(tensor.name, tensor.dtype, tensor.shape, tensor.constant)
