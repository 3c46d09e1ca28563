"""Two kernels that measure this machine's roof: its multiply-add rate, and how fast it reads.

They run in the same rounds as the contestants. Reading is measured on a block of the case's own size,
so it is the speed of whichever cache holds the case.
"""

from __future__ import annotations

import math
from pathlib import Path

from ray_msched.codegen.program import Argument, Program
from ray_msched.ir import ComputeDAG
from ray_msched.ir.dtypes import itemsize
from ray_msched.runtime import Kernel, compile_program
from ray_msched.target import Target

_STEPS = 200_000
_READ_BYTES = 32 << 20
_ACCUMULATORS = range(12)


def write_probes(dag: ComputeDAG, arithmetic: float, target: Target, folder: Path) -> dict[str, float]:
    """Saves the kernels `compute` and `memory`. A probe's time, times its factor, bounds the case's."""
    lanes, threads = target.vector_bytes // 4, target.threads
    updates = " ".join(f"s{i} = s{i} * a + a;" for i in _ACCUMULATORS)
    compute = f"vector a = *x * 0.5f; for (int step = 0; step < {_STEPS}; step++) {{ {updates} }}"
    _save(folder / "compute", target, len(_ACCUMULATORS), compute)

    size = sum(math.prod(tensor.shape) * itemsize(tensor.dtype) for tensor in (*dag.inputs, *dag.outputs))
    stride = len(_ACCUMULATORS)
    vectors = stride * max(1, size // (threads * stride * target.vector_bytes))
    read = vectors * threads * target.vector_bytes
    passes = max(1, _READ_BYTES // read)
    loads = " ".join(f"s{i} += x[i + {i}];" for i in _ACCUMULATORS)
    memory = (
        f"for (int p = 0; p < {passes}; p++) for (long i = 0; i < {vectors}; i += {stride}) {{ {loads} }}"
    )
    _save(folder / "memory", target, vectors, memory)

    flops = 2 * _STEPS * len(_ACCUMULATORS) * lanes * threads
    return {"compute": arithmetic / flops, "memory": size / (passes * read)}


def _save(path: Path, target: Target, vectors: int, loop: str) -> None:
    """`loop` runs on each thread, with its own `vectors` aligned vectors at x."""
    lanes, threads = target.vector_bytes // 4, target.threads
    source = f"""
    typedef float vector __attribute__((vector_size({target.vector_bytes})));
    int ms_pack(void) {{ return 0; }}
    int ms_run(void *const *args, void *packed, void *workspace, int threads) {{
        #pragma omp parallel for num_threads(threads)
        for (int t = 0; t < {threads}; t++) {{
            const vector *x = (const vector *)(((unsigned long)args[0] + 63) & ~63ul) + t * {vectors}l;
            vector {", ".join(f"s{i} = x[{i}]" for i in _ACCUMULATORS)};
            {loop}
            vector total = {" + ".join(f"s{i}" for i in _ACCUMULATORS)};
            __builtin_memcpy((float *)args[1] + t * {lanes}, &total, sizeof total);
        }}
        return 0;
    }}"""
    x = Argument("x", "float32", (threads * vectors * lanes + 16,))
    y = Argument("y", "float32", (threads, lanes))
    Kernel(compile_program(Program(source, target, (x,), (y,), parallel=True))).save(path)
