"""A few traces that hold every kind of instruction, each scope and each GPU axis between them."""

from collections import Counter

import ray_msched as ms
from ray_msched.schedule.instruction import KINDS

CPU = ms.Target(isa="x86-64", threads=2)
GPU = ms.target.GpuTarget()

_SAMPLED = {
    CPU: [
        "dense:m=9,n=20,k=12,constant=true",
        "conv2d:h=5,w=5,ci=3,co=8",
        "conv2d_transpose:h=3,w=3,ci=3,co=4",
        "softmax:m=6,n=20",
    ],
    GPU: ["matmul:m=64,n=64,k=64,dtype=float16", "matmul:m=128,n=128,k=64", "softmax:m=16,n=128"],
}


def every_instruction():
    chosen = [(_tiled_by_hand(), CPU), (_padded_by_hand(), CPU)]
    for target, specs in _SAMPLED.items():
        for spec in specs:
            context = ms.space.TuneContext(ms.workload(spec), target)
            samples = filter(None, (context.sample() for _ in range(64)))
            covered = {step for sch, its in chosen if its == target for step in _steps(sch)}
            chosen.append((_most_novel(list(samples), covered), target))
    used = {step for sch, _ in chosen for step in _steps(sch)}
    missing = {*KINDS, "block", "thread", "vthread", "register", "stack", "shared", "global"} - used
    assert not missing, f"no trace has {missing}"
    return {
        f"{target.kind} {sch.dag.name}": {
            "dag": sch.dag.as_json(),
            "target": target.as_json(),
            "trace": sch.trace.as_json(),
        }
        for sch, target in chosen
    }


def _most_novel(samples, covered):
    """A step counts for more the fewer samples have it."""
    counts = Counter(step for sch in samples for step in _steps(sch))
    return max(samples, key=lambda sch: sum(1 / counts[step] for step in _steps(sch) - covered))


def _steps(sch):
    steps = sch.trace.instructions
    words = {value for step in steps for value in step.attrs.values() if isinstance(value, str)}
    return words | {step.kind for step in steps}


def _tiled_by_hand():
    """The steps that the default rules seldom or never take."""
    A, B, r = ms.placeholder((12, 10), name="A"), ms.placeholder((10, 8), name="B"), ms.reduce_axis(10)
    E = ms.compute((12, 10), lambda i, k: A[i, k] + 1, "E")
    C = ms.compute((12, 8), lambda i, j: ms.sum(E[i, r] * B[r, j], axis=r), "C")
    D = ms.compute((12, 8), lambda i, j: C[i, j] * 2, "D")
    F = ms.compute((12, 8), lambda i, j: D[i, j] - 3, "F")
    S = ms.compute((), lambda: ms.sum(B[r, 0], axis=r), "S")
    sch = ms.Schedule(ms.ComputeDAG([A, B], [F, S], "tiled by hand"))
    sch.reverse_compute_inline(sch.get_stage(F))
    product = sch.get_stage(C)
    i, j, k = sch.get_loops(product)
    i0, i1 = sch.split(i, sch.sample_partitioned_tile(i, 2, 1, 2, decision=[3, 4]))
    j0, j1 = sch.split(j, sch.sample_perfect_tile(j, 2, decision=[2, 4]))
    sch.reorder(*sch.sample_order([i0, i1, j0], decision=[0, 2, 1]))
    sch.reorder(k, j1)
    sch.parallel(i0)
    sch.decompose_reduction(product, k)
    panel = sch.cache_read(product, B, "global")
    sch.compute_at(panel, i0)
    sch.pad_storage(panel, 3)
    shifted = sch.get_stage(E)
    sch.set_scope(shifted, "stack")
    sch.compute_at(shifted, sch.sample_compute_location(shifted, decision=1))
    total = sch.get_stage(S)
    sch.rfactor(sch.split(sch.get_loops(total)[0], [3, None])[0])
    sch.cache_write(total)
    return sch


def _padded_by_hand():
    X, W, r = ms.placeholder((9,), name="X"), ms.placeholder((3,), name="W"), ms.reduce_axis(3)

    def window(i):
        return ms.sum(ms.where((i + r >= 1) & (i + r < 10), X[i + r - 1], 0) * W[r], axis=r)

    Y, Z = ms.compute((9,), window, "Y"), ms.compute((9,), window, "Z")
    sch = ms.Schedule(ms.ComputeDAG([X, W], [Y, Z], "padded by hand"))
    sch.skip_zeros(sch.get_stage(Z))
    sch.cache_padding(sch.get_stage(Y))
    sch.skip_padding(sch.get_stage(Y), 0)
    return sch
