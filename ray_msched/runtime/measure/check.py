"""Checking a finished kernel in this process."""

from __future__ import annotations

from ray_msched.runtime.call.cuda.kernel import device_for
from ray_msched.runtime.call.kernel import Kernel
from ray_msched.runtime.measure.cuda.verify import DeviceCase, DeviceRun
from ray_msched.runtime.measure.problem import Problem
from ray_msched.runtime.measure.verify import POISONS, GuardedRun, require_signature


def check_kernel(kernel: Kernel, problem: Problem) -> None:
    """Compare every element of every output with the reference. Raises Error."""
    artifact = kernel.artifact
    require_signature(artifact, problem.dag)
    for turn, poison in enumerate(POISONS):
        case = problem.cases[turn % len(problem.cases)]
        if kernel.target.kind == "cuda":
            device = device_for(artifact)
            with device.current():
                DeviceRun(artifact, device).check(DeviceCase(case, device), poison)
        else:
            GuardedRun(artifact).check(case, [array.copy() for array in case.inputs], poison)
    for case in problem.drift_cases if kernel.target.kind == "cpu" else ():
        GuardedRun(artifact).check(case, [array.copy() for array in case.inputs], POISONS[0])
