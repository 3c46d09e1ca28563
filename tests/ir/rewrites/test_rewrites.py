"""Each rewrite finds its pattern, saves arithmetic, keeps the values, and leaves near misses alone."""

import math

import numpy as np
import pytest

import ray_msched as ms
from ray_msched.ir import rewrites
from ray_msched.ir.reference import evaluate
from ray_msched.runtime import Problem
from ray_msched.space.variants import variants_of

TOLERANCE = 1e-4


def attention(n=40, mask=None, tolerance=TOLERANCE):
    q, k, v = (ms.placeholder((2, n, 4)) for _ in "qkv")
    if mask is None:
        return ms.ComputeDAG([q, k, v], ms.attention(q, k, v), tolerance=tolerance)
    c, t = ms.reduce_axis(4), ms.reduce_axis(n)
    s = ms.compute(
        (2, n, n), lambda h, i, j: ms.where(mask(i, j), ms.sum(q[h, i, c] * k[h, j, c], c), -math.inf)
    )
    peak = ms.compute((2, n), lambda h, i: ms.max(s[h, i, t], t))
    p = ms.compute(s.shape, lambda h, i, j: ms.exp(s[h, i, j] - peak[h, i]))
    out = ms.compute(q.shape, lambda h, i, x: ms.sum(p[h, i, t] * v[h, t, x], t) / ms.sum(p[h, i, t], t))
    return ms.ComputeDAG([q, k, v], out, tolerance=tolerance)


def log_sum_exp():
    x, k = ms.placeholder((3, 50)), ms.reduce_axis(50)
    peak = ms.compute(3, lambda i: ms.max(x[i, k], k))
    total = ms.compute(3, lambda i: ms.log(ms.sum(ms.exp(x[i, k] - peak[i]), k)) + peak[i])
    return ms.ComputeDAG(x, total, tolerance=TOLERANCE)


def running(neutral=0):
    x, k = ms.placeholder((3, 40)), ms.reduce_axis(40)
    return ms.ComputeDAG(x, ms.compute(x.shape, lambda i, j: ms.sum(ms.where(k <= j, x[i, k], neutral), k)))


def histogram():
    labels, k = ms.placeholder(200, "int32"), ms.reduce_axis(200)
    return ms.ComputeDAG(labels, ms.compute(9, lambda m: ms.sum((labels[k] == m).astype("int32"), k)))


def chain(tolerance=TOLERANCE):
    (a, b, c), j, k = (ms.placeholder((12, 12)) for _ in "abc"), ms.reduce_axis(12), ms.reduce_axis(12)
    product = ms.compute((12, 12), lambda i, m: ms.sum(a[i, j] * b[j, k] * c[k, m], [j, k]))
    return ms.ComputeDAG([a, b, c], product, tolerance=tolerance)


def convolution(more=""):
    return ms.workload(f"conv2d:h=9,w=10,ci=32,co=32,constant=true,tolerance=1e-4{more}")


def sound(dag, *applied):
    return [each for each in variants_of(dag, applied) if each.name != "original" and not each.fault]


def assert_same_values(dag, variant, inputs=None):
    inputs = inputs or Problem(dag).arrays()
    (wanted,), (found,) = evaluate(dag, inputs), evaluate(variant.dag, inputs)
    np.testing.assert_allclose(
        found, wanted, atol=TOLERANCE * np.nanmax(np.abs(wanted)) * bool(dag.tolerance), rtol=1e-5
    )


@pytest.mark.parametrize(
    ("dag", "rewrite", "saving"),
    [
        (attention(mask=lambda i, j: j <= i), rewrites.SkipMasked(), 1.7),
        (running(), rewrites.FindScans(), 10),
        (histogram(), rewrites.FindScatters(), 4),
        (chain(), rewrites.OrderContractions(), 8),
        (convolution(), rewrites.Winograd([4]), 1.5),
        (ms.workload("max_pool2d:h=20,w=20,c=2,kernel=5,stride=1"), rewrites.SeparateWindows(), 2),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_rewrite_saves_arithmetic_and_keeps_the_values(dag, rewrite, saving):
    (original,), (variant,) = variants_of(dag, []), sound(dag, rewrite)
    assert variant.arithmetic * saving < original.arithmetic
    assert_same_values(dag, variant)


@pytest.mark.parametrize(
    "dag",
    [attention(mask=lambda i, j: j <= i, tolerance=None), running(1), chain(None), convolution(",stride=2")],
    ids=["no tolerance", "another constant", "a strict chain", "a stride"],
)
def test_a_near_miss_is_left_alone(dag):
    assert not sound(dag, *ms.space.defaults("cpu").rewrites, rewrites.BlockSoftmax(8))


@pytest.mark.parametrize(
    "dag",
    [
        attention(),
        attention(43, lambda i, j: j <= i),
        attention(43, lambda i, j: (j < i) & (i - j < 9)),
        log_sum_exp(),
    ],
    ids=["plain", "causal", "a window with an empty row", "log-sum-exp"],
)
def test_a_softmax_goes_block_by_block(dag):
    variant = sound(dag, rewrites.SkipMasked(), rewrites.BlockSoftmax(8))[-1]
    assert variant.name.endswith("BlockSoftmax")
    assert_same_values(dag, variant, [30 * each for each in Problem(dag).arrays()])


def test_a_softmax_that_is_an_output_keeps_its_rows():
    assert not sound(ms.workload("softmax:m=4,n=64,tolerance=1e-4"), rewrites.BlockSoftmax(8))


def test_no_row_of_scores_exists_in_attention_by_blocks():
    context = ms.space.TuneContext(attention(512), "cpu", rewrites=[rewrites.BlockSoftmax(32)])
    spaces = [context.realize(each) for each in context.design_spaces() if each.variant]
    shapes = {stage.storage_shape for sch in spaces for stage in sch.state.stages if stage.name == "scores"}
    assert (1, 48, 1, 32) in shapes  # some queries against one block of keys


def test_labels_out_of_range_add_to_nothing():
    labels = np.arange(-100, 100, dtype=np.int32)
    labels[:2] = -(2**31), 2**31 - 1
    assert ms.build(histogram())(labels).tolist() == [1] * 9
