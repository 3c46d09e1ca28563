"""Whole schedules, of the kinds that the rules make."""

import numpy as np

import ray_msched as ms
from ray_msched.codegen import generate
from ray_msched.target import Target
from tests.codegen.running import built, run
from tests.schedule.examples import matmul, start, total

rng = np.random.default_rng(0)


def test_a_packed_matmul_with_a_tail_on_every_axis():
    sch, c, i, j, k = start(matmul(509, 521, 523), "C")
    (i0, i1), (j0, j1), (k0, k1) = (
        sch.split(i, [None, 6]),
        sch.split(j, [None, 16]),
        sch.split(k, [None, 128]),
    )
    sch.reorder(j0, k0, i0, k1, i1, j1)
    sch.parallel(j0)
    sch.unroll(i1)
    sch.vectorize(j1)
    panel, rows = sch.cache_read(c, "B"), sch.cache_read(c, "A")
    sch.compute_at(panel, k0)
    for packed in panel, rows:
        sch.rewrite_layout(packed)
    sch.vectorize(sch.get_loops(panel)[-1])
    assert "allocate B_read[128, 16], in loop order" in str(sch)
    a, b = (rng.integers(-4, 5, tensor.shape).astype("float32") for tensor in sch.dag.inputs)
    np.testing.assert_array_equal(run(sch, a, b), a @ b)


def test_a_padded_convolution():
    x, w = ms.placeholder((5, 13, 19), name="X"), ms.placeholder((7, 5, 3, 3), name="W", constant=True)
    padded = ms.compute(
        (5, 15, 21),
        lambda c, y, z: ms.where((y > 0) & (y < 14) & (z > 0) & (z < 20), x[c, y - 1, z - 1], 0),
        "P",
    )
    c, r, s = (ms.reduce_axis(extent) for extent in (5, 3, 3))
    out = ms.compute(
        (7, 13, 19), lambda o, y, z: ms.sum(padded[c, y + r, z + s] * w[o, c, r, s], [c, r, s]), "Y"
    )
    sch, stage, o, y, z, *window = start(ms.ComputeDAG([x, w], [out]), "Y")
    (o0, o1), (z0, z1) = sch.split(o, [None, 4]), sch.split(z, [None, 8])
    sch.reorder(y, o0, z0, *window, o1, z1)
    sch.parallel(y)
    sch.unroll(o1)
    sch.vectorize(z1)
    sch.rewrite_layout(sch.cache_read(stage, w))
    sch.compute_at(pad := sch.get_stage(padded), y)
    sch.vectorize(sch.get_loops(pad)[-1])
    assert "allocate P[5, 3, 21]" in str(sch)

    image, weights = (rng.integers(-4, 5, tensor.shape).astype("float32") for tensor in (x, w))
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(image, [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2)
    )
    kernel = built(sch).with_constants({w: weights})
    np.testing.assert_array_equal(kernel(image), np.einsum("cyzrs,ocrs->oyz", windows, weights))


def test_a_softmax_under_one_row_loop():
    x, k = ms.placeholder((37, 101), name="X"), ms.reduce_axis(101)
    top = ms.compute(37, lambda i: ms.max(x[i, k], k), "top")
    powers = ms.compute(x.shape, lambda i, j: ms.exp(x[i, j] - top[i]), "powers")
    sums = ms.compute(37, lambda i: ms.sum(powers[i, k], k), "sums")
    out = ms.compute(x.shape, lambda i, j: powers[i, j] / sums[i], "Y")
    sch, _, row, column = start(ms.ComputeDAG([x], [out]), "Y")
    sch.parallel(row)
    sch.vectorize(column)
    for tensor in sums, powers, top:
        sch.compute_at(stage := sch.get_stage(tensor), row)
        sch.vectorize(sch.get_loops(stage)[-1])
    assert generate(sch, Target()).workspace_bytes == 0
    values = rng.normal(-100, 5, x.shape).astype("float32")
    expected = np.exp(values.astype(float) - values.max(axis=1, keepdims=True))
    np.testing.assert_allclose(run(sch, values), expected / expected.sum(axis=1, keepdims=True), rtol=2e-6)


def test_a_sum_over_vector_lanes_through_rfactor():
    sch, _, k = start(total((1003,)), "S")
    partial = sch.rfactor(sch.split(k, [None, 8])[1])
    lane, step = sch.get_loops(partial)
    sch.reorder(step, lane)
    sch.vectorize(lane)
    assert "f32x8 acc" in generate(sch, Target(isa="x86-64-v3")).source
    assert run(sch, np.arange(1, 1004)) == 1003 * 1004 // 2
