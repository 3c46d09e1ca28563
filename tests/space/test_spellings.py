"""A computation gives the same numbers, and the same kind of schedule, however it is written."""

import numpy as np
import pytest

import ray_msched as ms
from ray_msched.ir.reference import expect
from ray_msched.space import TuneContext


def interleaved_convolution(dtype="float32", staged=True):
    x = ms.placeholder((5, 6), dtype, name="x")
    w = ms.placeholder((4, 6, 19), dtype, name="w")
    tap, channel = ms.reduce_axis(4), ms.reduce_axis(6)
    if staged:
        spread = ms.compute((9, 6), lambda i, c: ms.where(i % 2 == 0, x[i // 2, c], 0))
        padded = ms.compute((13, 6), lambda i, c: ms.where((i < 2) | (i >= 11), 0, spread[i - 2, c]))
    else:
        padded = ms.compute(
            (13, 6), lambda i, c: ms.where((i >= 2) & (i < 11) & (i % 2 == 0), x[(i - 2) // 2, c], 0)
        )
    out = ms.compute(
        (10, 19), lambda i, o: ms.sum(padded[i + tap, channel] * w[3 - tap, channel, o], [tap, channel])
    )
    return ms.ComputeDAG([x, w], [out])


def samples(dag, step, count=3):
    context = TuneContext(dag)
    spaces = [s for s in context.design_spaces() if any(i.kind == step for i in s.instructions)]
    assert spaces, f"no design space uses {step}"
    found = [sch for _ in range(20) if (sch := context.sample(spaces))]
    assert len(found) >= count
    return found[:count]


def small_integers(dag):
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, tensor.shape).astype(tensor.dtype) for tensor in dag.inputs]


@pytest.mark.parametrize(("dtype", "staged"), [("float32", True), ("float16", False), ("int32", True)])
def test_interleaved_zeros_are_skipped(dtype, staged):
    dag = interleaved_convolution(dtype, staged)
    inputs = small_integers(dag)
    (expected,) = expect(dag, inputs)
    for sch in samples(dag, "skip_zeros"):
        np.testing.assert_array_equal(ms.build(sch)(*inputs), expected.value)


@pytest.mark.parametrize("poison", [np.inf, np.nan])
def test_a_skipped_zero_times_infinity_is_still_nan(poison):
    dag = interleaved_convolution()
    x, w = small_integers(dag)
    x[x == 0] = 1
    w[1, 2, 7] = poison
    padded = np.zeros((13, 6), np.float32)
    padded[2:11:2] = x
    with np.errstate(invalid="ignore"):
        expected = np.stack([(padded[i : i + 4, :, None] * w[::-1]).sum((0, 1)) for i in range(10)])
    assert np.isnan(expected[:, 7]).any() and np.isinf(expected).any() == np.isinf(poison)
    for sch in samples(dag, "skip_zeros"):
        np.testing.assert_array_equal(ms.build(sch)(x, w), expected)


def test_padding_inside_a_reduction_becomes_a_stage():
    x, w = ms.placeholder((21, 3)), ms.placeholder((5, 3, 10))
    tap, channel = ms.reduce_axis(5), ms.reduce_axis(3)

    def element(i, o):
        at = 2 * i + tap - 2
        return ms.sum(
            ms.where((at >= 0) & (at < 21), x[at, channel], 1.5) * w[tap, channel, o], [tap, channel]
        )

    dag = ms.ComputeDAG([x, w], [ms.compute((11, 10), element)])
    a, b = small_integers(dag)
    padded = np.pad(a, ((2, 2), (0, 0)), constant_values=1.5)
    expected = np.stack([np.einsum("tc,tco->o", padded[2 * i : 2 * i + 5], b) for i in range(11)])
    for sch in samples(dag, "cache_padding"):
        np.testing.assert_array_equal(ms.build(sch)(a, b), expected)


def shallow_convolution(dtype="float32", staged=True, fill=0, depth=4):
    """Three taps each way, so that a sixth of those along the depth of 4 lie in the padding."""
    x, w = ms.placeholder((depth, 60, 2), dtype), ms.placeholder((3, 3, 2, 19), dtype)
    taps = kd, kw, channel = ms.reduce_axis(3), ms.reduce_axis(3), ms.reduce_axis(2)

    def pad(d, i, c):
        return ms.where((d >= 1) & (d <= depth) & (i >= 1) & (i <= 60), x[d - 1, i - 1, c], fill)

    padded = ms.compute((depth + 2, 62, 2), pad)

    def element(d, i, o):
        at = d + kd, i + kw, channel
        return ms.sum((padded[at] if staged else pad(*at)) * w[kd, kw, channel, o], list(taps))

    return ms.ComputeDAG([x, w], [ms.compute((depth, 60, 19), element)])


@pytest.mark.parametrize(
    ("dtype", "staged", "corner"),
    [("float32", True, np.inf), ("float32", False, np.nan), ("float16", True, 2), ("int32", False, 2)],
)
def test_padding_along_a_shallow_axis_is_skipped_and_still_gives_nan(dtype, staged, corner):
    dag = shallow_convolution(dtype, staged)
    x, w = small_integers(dag)
    x[x == 0], w[0, 1, 0, 7] = 1, corner
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((1, 1), (1, 1), (0, 0))), (3, 3, 2))
    with np.errstate(invalid="ignore"):
        expected = (windows[:, :, 0, ..., None] * w).sum((2, 3, 4))
    assert np.isnan(expected[0, :, 7]).all() != np.isfinite(corner)
    for sch in samples(dag, "skip_padding"):
        np.testing.assert_array_equal(ms.build(sch)(x, w), expected)


@pytest.mark.parametrize("change", [{"fill": 1}, {"depth": 40}])
def test_padding_that_is_not_zero_or_is_a_small_share_is_not_skipped(change):
    spaces = TuneContext(shallow_convolution(**change)).design_spaces()
    assert "skip_padding" not in {step.kind for space in spaces for step in space.instructions}


def test_a_cache_of_a_narrow_operand_holds_it_widened():
    a, b = ms.placeholder((7, 9), "int8"), ms.placeholder((9, 20), "int8")
    k = ms.reduce_axis(9)
    c = ms.compute((7, 20), lambda i, j: ms.sum(a[i, k].astype("int32") * b[k, j].astype("int32"), k))
    sch = ms.Schedule(ms.ComputeDAG([a, b], [c]))
    assert sch.get(sch.cache_read(sch.get_stage(c), b)).tensor.dtype == "int32"
    x, y = np.full((7, 9), -128, np.int8), np.full((9, 20), 127, np.int8)
    np.testing.assert_array_equal(ms.build(sch)(x, y), np.full((7, 20), -128 * 127 * 9))


@pytest.mark.parametrize("rows", [101, 4001])
def test_threads_do_each_job_once_whether_or_not_they_take_them_in_pieces(rows):
    x = ms.placeholder((rows, 37))
    k = ms.reduce_axis(37)
    total = ms.compute(rows, lambda i: ms.sum(x[i, k], k))
    sch = ms.Schedule(ms.ComputeDAG([x], [total]))
    sch.parallel(sch.get_loops(sch.get_stage(total))[0])
    kernel, values = ms.build(sch, threads=2), np.arange(rows * 37, dtype=np.float32).reshape(rows, 37) % 11
    for _ in range(200):
        np.testing.assert_array_equal(kernel(values, out=np.full(rows, np.nan, np.float32)), values.sum(1))


def test_unnamed_axes_are_told_apart():
    x = ms.placeholder((10, 10))
    r, s = ms.reduce_axis(3), ms.reduce_axis(3)
    out = ms.compute((8, 8), lambda i, j: ms.sum(x[i + r, j + s], [r, s]))
    sch = ms.Schedule(ms.ComputeDAG([x], [out]))
    before = sch.fingerprint()
    *_, first, second = sch.get_loops(sch.get_stage(out))
    sch.reorder(second, first)
    assert sch.fingerprint() != before
