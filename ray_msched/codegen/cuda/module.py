"""The whole CUDA file: a kernel for each nest."""

from __future__ import annotations

from collections.abc import Sequence

from ray_msched.codegen.c.library import scalar_type, stored_as
from ray_msched.codegen.c.loops import indented
from ray_msched.codegen.cuda.kernel import KernelPrinter
from ray_msched.codegen.cuda.library import CudaLibrary
from ray_msched.codegen.cuda.lower import GpuNest
from ray_msched.codegen.lower import Lowered
from ray_msched.codegen.memory import MemoryPlan
from ray_msched.codegen.program import Launch
from ray_msched.errors import Error
from ray_msched.target import GpuTarget

_PRELUDE = """\
#ifdef __CUDACC_RTC__
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;
#define INT64_MIN (-9223372036854775807ll - 1)
#define __builtin_inff() __uint_as_float(0x7f800000u)
#define __builtin_nanf(tag) __uint_as_float(0x7fc00000u)
#define __builtin_inf() ((double)__builtin_inff())
#define __builtin_nan(tag) ((double)__builtin_nanf(tag))
#else
#include <stdint.h>
#endif

#ifndef MS_KERNEL
#define MS_KERNEL extern "C" __global__
#endif
#define MS_HELPER static __device__ __forceinline__
#ifdef __CUDACC__
#pragma nv_diag_suppress 177, 186, 514, 550 /* unused variables, and comparisons that a type decides */
#endif\
"""
_MAX_ARGUMENTS = 500  # a kernel's parameters must fit in 4 KiB


def emit_cuda(
    parts: Sequence[tuple[Lowered, MemoryPlan]], target: GpuTarget
) -> tuple[str, tuple[Launch, ...]]:
    """One part, or one for each band. The last is for the whole range of sizes."""
    sizes = [each.name for each in parts[-1][0].sizes]
    if len(parts[0][0].arguments) + len(sizes) > _MAX_ARGUMENTS:
        raise Error(f"a CUDA kernel takes at most {_MAX_ARGUMENTS} tensors. Stack some of them into one.")
    library, kernels, launches = CudaLibrary(), [], []
    nests = ((band, nest) for band, (lowered, _) in enumerate(parts) for nest in lowered.nests)
    for number, (band, nest) in enumerate(nests):
        assert isinstance(nest, GpuNest)
        lowered, plan = parts[band]
        printer = KernelPrinter(nest, lowered.arguments, plan, library, sizes)
        body, threads = printer.lines(), nest.grid.thread.extent
        if printer.shared_bytes > target.shared_bytes:
            raise Error(
                f"this schedule needs {printer.shared_bytes} bytes of shared memory in one block, and "
                f"{target} has {target.shared_bytes}. Use smaller tiles, or a shallower pipeline."
            )
        parameters = [
            f"{'const ' * (buffer is not nest.result)}{scalar_type(stored_as(buffer.dtype))} "
            f"*__restrict__ {printer.names.buffer(buffer)}"
            for buffer in lowered.arguments
        ]
        parameters += ["char *packed", "char *workspace", *(f"int64_t size{n}" for n in range(len(sizes)))]
        name, listed = f"ms_kernel{number}", ", ".join(parameters)
        head = f"MS_KERNEL void __launch_bounds__({threads}) {name}({listed}) {{"
        kernels.append("\n".join([head, *indented(body), "}"]))
        launches.append(
            Launch(name, nest.grid.block.extent, threads, printer.shared_bytes, nest.is_constant, band)
        )
    return "\n\n".join(filter(None, [_PRELUDE, library.source(), *kernels])) + "\n", tuple(launches)
