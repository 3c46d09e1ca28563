"""Small computations to schedule."""

import ray_msched as ms


def matmul(m=12, n=10, k=6, constant=False):
    a, b = ms.placeholder((m, k), name="A"), ms.placeholder((k, n), name="B", constant=constant)
    r = ms.reduce_axis(k, "k")
    return ms.ComputeDAG([a, b], [ms.compute((m, n), lambda i, j: ms.sum(a[i, r] * b[r, j], r), "C")])


def chain(shape=(12, 6)):
    a = ms.placeholder(shape, name="A")
    b = ms.compute(shape, lambda i, j: a[i, j] * 2, "B")
    return ms.ComputeDAG([a], [ms.compute(shape, lambda i, j: b[i, j] + 3, "C")])


def stencil(n=20):
    a = ms.placeholder(n + 2, name="A")
    b = ms.compute(n + 2, lambda i: a[i] * 2, "B")
    return ms.ComputeDAG([a], [ms.compute(n, lambda i: b[i] + b[i + 2], "C")])


def diamond(n=8):
    a = ms.placeholder(n, name="A")
    b = ms.compute(n, lambda i: a[i] * 2, "B")
    c = ms.compute(n, lambda i: b[i] + 1, "C")
    return ms.ComputeDAG([a], [ms.compute(n, lambda i: b[i] * c[i], "D")])


def dense_relu(m=12, n=10, k=6):
    inner = matmul(m, n, k)
    (c,) = inner.outputs
    return ms.ComputeDAG(inner.inputs, [ms.compute((m, n), lambda i, j: ms.maximum(c[i, j], 0), "D")])


def total(shape, axis=0, op=ms.sum, dtype="float32"):
    """A reduction along one axis."""
    x, k = ms.placeholder(shape, dtype, "X"), ms.reduce_axis(shape[axis], "k")
    kept = shape[:axis] + shape[axis + 1 :]
    return ms.ComputeDAG([x], [ms.compute(kept, lambda *i: op(x[(*i[:axis], k, *i[axis:])], k), "S")])


def start(dag, name):
    """A new schedule, a stage of it, and that stage's loops."""
    sch = ms.Schedule(dag)
    stage = sch.get_stage(name)
    return sch, stage, *sch.get_loops(stage)
