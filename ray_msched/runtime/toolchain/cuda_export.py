"""A GPU's program with a launcher that nvcc compiles."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ray_msched.codegen.program import ALIGNMENT, VECTOR_ALIGNMENT, Band, Launch, Program
from ray_msched.runtime.toolchain.interface import Interface

_DEFINITIONS = """\
#define MS_KERNEL static __global__
#define MS_TRY(call) do { const cudaError_t error = (call); if (error) return -(int)error; } while (0)"""


def cuda_files(program: Program, name: str) -> dict[str, str]:
    interface = Interface(program, name, "cudaStream_t stream")
    waits = "waits for them, to report an index" if program.index_errors else "returns at once"
    return {
        ".cu": interface.source(
            _DEFINITIONS,
            _launcher(interface, interface.constants, packs=True),
            _launcher(interface, interface.arguments, packs=False),
            other_errors="cudaGetErrorString((cudaError_t)-status)",
        ),
        ".h": interface.header(
            building=f" * Compile: nvcc -arch={program.target.isa} -c {name}.cu",
            notes=f" * Pointers are to device memory, and arrays are aligned to {VECTOR_ALIGNMENT} bytes.\n"
            f" * A call puts its kernels on `stream`, and {waits}.",
            include="#include <cuda_runtime_api.h>\n",
            definitions="",
            statuses="a launch failed, or an index from data was out of range",
        ),
    }


def _launcher(interface: Interface, passed: Collection[str], packs: bool) -> str:
    program = interface.program
    pointers = [each if each in passed else "0" for each in interface.arguments]
    pointers += ["(char *)packed" if interface.constants else "0", "(char *)workspace"]
    arguments = ", ".join([*pointers, *("0" if packs else each for each in interface.sizes)])
    lines = ["int status = 0;"]
    for number, band in enumerate(program.bands or [Band((), program.workspace_bytes)]):
        own = [each for each in program.launches if (each.packs, each.band) == (packs, number)]
        steps = _launches(own, arguments, band.workspace_bytes - ALIGNMENT if program.index_errors else None)
        if interface.sizes and not packs:
            steps = [
                f"if ({band.test(list(interface.sizes))}) {{",
                *(f"    {each}" for each in [*steps, "return status;"]),
                "}",
            ]
        lines += steps + ["if (status) return status;"] * (packs and number + 1 < len(program.bands))
    return "\n".join(f"    {line}" for line in [*lines, "return status;"])


def _launches(launches: Sequence[Launch], arguments: str, status_offset: int | None) -> list[str]:
    lines = []
    for each in launches:
        limit = "cudaFuncAttributeMaxDynamicSharedMemorySize"
        lines += [
            f"MS_TRY(cudaFuncSetAttribute({each.name}, {limit}, {each.shared_bytes}));",
            f"{each.name}<<<{each.blocks}, {each.threads}, {each.shared_bytes}, stream>>>({arguments});",
            "MS_TRY(cudaGetLastError());",
        ]
    if status_offset is None:
        return lines
    place = f"(char *)workspace + {status_offset}"
    return [
        f"MS_TRY(cudaMemsetAsync({place}, 0, sizeof status, stream));",
        *lines,
        f"MS_TRY(cudaMemcpyAsync(&status, {place}, sizeof status, cudaMemcpyDeviceToHost, stream));",
        "MS_TRY(cudaStreamSynchronize(stream));",
    ]
