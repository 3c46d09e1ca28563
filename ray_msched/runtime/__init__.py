"""Compile, cache, load, call, check and time kernels. Needs neither Ray nor torch."""

from ray_msched.runtime.call.kernel import Kernel, load_kernel
from ray_msched.runtime.measure.check import check_kernel
from ray_msched.runtime.measure.lock import device_lock
from ray_msched.runtime.measure.measurement import Measurement
from ray_msched.runtime.measure.measurer import Measurer
from ray_msched.runtime.measure.problem import Problem
from ray_msched.runtime.measure.rival import check_reference, race
from ray_msched.runtime.toolchain.build import Artifact, BuildError, compile_program
from ray_msched.runtime.toolchain.compiler import find_compiler, kernel_flags
from ray_msched.runtime.toolchain.export import export_program

__all__ = [
    "Artifact",
    "BuildError",
    "Kernel",
    "Measurement",
    "Measurer",
    "Problem",
    "check_kernel",
    "check_reference",
    "compile_program",
    "device_lock",
    "export_program",
    "find_compiler",
    "kernel_flags",
    "load_kernel",
    "race",
]
