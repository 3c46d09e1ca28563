"""Checking a finished kernel in this process."""

from __future__ import annotations

from itertools import chain

from ray_msched.ir.bands import describe
from ray_msched.runtime.call.cuda.kernel import device_for
from ray_msched.runtime.call.kernel import Kernel
from ray_msched.runtime.measure.cuda.verify import DeviceCase, DeviceRun
from ray_msched.runtime.measure.problem import Problem
from ray_msched.runtime.measure.verify import POISONS, GuardedRun, WrongResult, require_signature
from ray_msched.runtime.toolchain.build import Artifact


def check_kernel(kernel: Kernel, problem: Problem) -> None:
    """Compare every element of every output with the reference. Raises Error."""
    require_signature(kernel.artifact, problem.dag)
    for point, fixed in chain(problem.sized_cases, problem.edge_cases(kernel.artifact.program)):
        try:
            _check(kernel.artifact.at(point), fixed)
        except WrongResult as fault:
            raise WrongResult(f"At {describe(point)}: {fault}") if point else fault from None


def _check(artifact: Artifact, problem: Problem) -> None:
    for turn, poison in enumerate(POISONS):
        case = problem.cases[turn % len(problem.cases)]
        if artifact.program.target.kind == "cuda":
            device = device_for(artifact)
            with device.current():
                DeviceRun(artifact, device).check(DeviceCase(case, device), poison)
        else:
            GuardedRun(artifact).check(case, [array.copy() for array in case.inputs], poison)
    for case in problem.drift_cases if artifact.program.target.kind == "cpu" else ():
        GuardedRun(artifact).check(case, [array.copy() for array in case.inputs], POISONS[0])
