"""Lower a schedule, place its buffers, and print it."""

from __future__ import annotations

from ray_msched.codegen.c.module import emit_c
from ray_msched.codegen.lower import lower
from ray_msched.codegen.memory import plan_memory
from ray_msched.codegen.program import Argument, Program
from ray_msched.ir.tensor import Tensor
from ray_msched.schedule import Schedule
from ray_msched.target import Target


def generate(sch: Schedule, target: Target) -> Program:
    lowered = lower(sch, target)
    plan = plan_memory(lowered, target.threads if lowered.is_parallel else 1)
    return Program(
        source=emit_c(lowered, plan, target.threads),
        target=target,
        inputs=tuple(map(_argument, sch.dag.inputs)),
        outputs=tuple(map(_argument, sch.dag.outputs)),
        workspace_bytes=plan.workspace_bytes,
        packed_bytes=plan.packed_bytes,
        parallel=lowered.is_parallel,
        index_errors=lowered.index_errors,
    )


def _argument(tensor: Tensor) -> Argument:
    return Argument(tensor.name, tensor.dtype, tensor.shape, tensor.constant)
