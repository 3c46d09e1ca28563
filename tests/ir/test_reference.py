"""The reference's values, and its tolerances: right kernels pass, and wrong ones do not."""

import operator
import random
import tracemalloc

import numpy as np
import pytest
import threadpoolctl

import ray_msched as ms
from ray_msched.ir.dtypes import FLOATS, is_float, numpy_dtype
from ray_msched.ir.reference import contraction, evaluate, expect, plan
from tests.ir.simulate import simulate

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

UNARY = [
    *(operator.neg, ms.abs, ms.floor, ms.round, ms.exp, ms.log, ms.sqrt, ms.sin, ms.cos, ms.tanh, ms.erf),
    *(lambda x: x**2, lambda x: x * 0.1, lambda x: x + 1, lambda x: 1 / x, lambda x: ms.maximum(x, 0)),
]
BINARY = [
    *(operator.add, operator.sub, operator.mul) * 3,
    *(operator.truediv, operator.floordiv, operator.mod, operator.lt, operator.ge, operator.eq),
    *(operator.and_, operator.xor, ms.pow, ms.maximum, ms.minimum),
]


def random_expression(rng, tensors, axes, depth):
    def smaller(scope=axes):
        return random_expression(rng, tensors, scope, depth - 1)

    if not depth or rng.random() < 0.1:
        tensor, row, column = rng.choice(tensors), rng.choice(axes), rng.choice(axes)
        if rng.random() < 0.03:
            r = ms.reduce_axis(6)
            total = ms.sum(tensor[row - 1, r], r)
            return ms.where(row > 0, ms.where(column > 2, total, rng.choice([total + 1, 0])), 1)
        return tensor[row, column] if rng.random() < 0.8 else ms.where(row > 0, tensor[row - 1, column], 0)
    k = ms.reduce_axis(6)
    (build,) = rng.choices(
        [
            lambda: rng.choice(UNARY)(smaller()),
            lambda: rng.choice(BINARY)(smaller(), smaller()),
            lambda: smaller().astype(rng.choice([*FLOATS, "int8", "uint8", "int32", "int64", "bool"])),
            lambda: ms.where(smaller() > 0.5, smaller(), smaller()),
            lambda: rng.choice([ms.sum, ms.max, ms.min])(smaller([*axes, k, k]), k),
            lambda: ms.sum(smaller([axes[0], k]) * smaller([axes[1], k]), k),
            lambda: ms.sum(ms.where(k <= axes[0], smaller([axes[0], k]) * smaller([axes[1], k]), 0), k),
        ],
        [4, 8, 2, 1, 1, 1, 0.5],
    )
    try:
        return build()
    except ms.Error:  # the operands' types do not suit the operation
        return smaller()


def random_case(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    inputs = [ms.placeholder((6, 6), dtype) for dtype in [rng.choice(FLOATS)] * 2]
    arrays = []
    for tensor in inputs:
        values = numbers.standard_normal((6, 6)) * rng.choice([1, 1, 10, 300, 1e-6, 1e-20, 1e19])
        values = np.round(values * 3) if rng.random() < 0.3 else values
        if rng.random() < 0.2:
            values.flat[numbers.integers(36, size=3)] = numbers.choice([np.nan, np.inf, -np.inf, 0, 1e-40], 3)
        with np.errstate(over="ignore"):
            arrays.append(values.astype(numpy_dtype(tensor.dtype)))
    tensors = list(inputs)
    for _ in range(2):
        tensors.append(ms.compute((6, 6), lambda i, j: random_expression(rng, tensors, [i, j], 3)))
    return ms.ComputeDAG(inputs, tensors[2:]), arrays


def test_simulated_right_kernels_pass_on_random_programs():
    bounded = total = 0
    for seed in range(200):
        dag, arrays = random_case(seed)
        for expected, actual in zip(expect(dag, arrays), simulate(dag, arrays, seed), strict=True):
            assert expected.mismatch(actual) is None, f"seed {seed}\n{dag}"
            bounded, total = bounded + np.isfinite(expected.tolerance).sum(), total + actual.size
    assert bounded > 0.8 * total


def test_the_size_of_blocks_changes_nothing(monkeypatch):
    spec = "conv2d:h=9,w=8,ci=40,co=6,groups=2,bias=true,activation=relu"
    for dag in map(
        ms.workload, [spec, "max_pool2d:h=20,w=20,c=2,kernel=18", "matmul:m=3,n=5,k=999,dtype=int8"]
    ):
        arrays = [np.random.default_rng(0).integers(-3, 4, t.shape).astype(t.dtype) for t in dag.inputs]
        (whole,) = expect(dag, arrays)
        with monkeypatch.context() as patch:
            patch.setattr(plan, "BLOCK_ELEMENTS", 1)
            (pieces,) = expect(dag, arrays)
        assert (whole.value == pieces.value).all() and not pieces.tolerance.any()


def test_memory_does_not_grow_with_the_number_of_terms():
    X, k = ms.placeholder((200, 200)), ms.reduce_axis(200)
    dag = ms.ComputeDAG([X], [ms.compute((200, 200), lambda i, j: ms.min(X[i, k] + X[k, j], k))])
    x = np.random.default_rng(0).integers(99, size=X.shape).astype(np.float32)
    tracemalloc.start()
    (shortest,) = evaluate(dag, [x])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200**3 * 8 / 3
    assert (shortest[0] == (x[0][:, None] + x).min(0)).all()


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize("term", [operator.mul, operator.add, lambda x, y: x * y * 2, lambda x, y: x**2])
def test_one_dropped_term_in_65536_shows_on_small_integers(dtype, term):
    X, Y, k = ms.placeholder(65536, dtype), ms.placeholder(65536, dtype), ms.reduce_axis(65536)
    dag = ms.ComputeDAG([X, Y], [ms.compute((), lambda: ms.sum(term(X[k], Y[k]), k))])
    x, y = np.random.default_rng(0).integers(1, 4, (2, 65536)).astype(dtype)
    (expected,) = expect(dag, [x, y])
    assert expected.tolerance == 0
    assert expected.mismatch(term(x, y).sum(dtype=dtype)) is None
    assert "1 of 1 elements" in expected.mismatch(term(x, y)[1:].sum(dtype=dtype))


def elementwise(function, *values, dtype="float32"):
    X = ms.placeholder(len(values), dtype)
    dag = ms.ComputeDAG([X], [ms.compute(len(values), lambda i: function(X[i]))])
    return expect(dag, [np.array(values, numpy_dtype(dtype))])[0]


def test_the_bound_is_a_few_ulps_for_a_smooth_function():
    expected = elementwise(lambda x: ms.exp(x) * 3 + 1, -2.0, 0.3, 5.0)
    assert (expected.tolerance < 1e-6 * expected.value).all()
    assert "the first, at [0]" in expected.mismatch(expected.value * (1 + 2e-6))


def test_a_jump_is_open_only_where_the_error_reaches_it():
    assert elementwise(lambda x: ms.floor(ms.exp(x)), 0, 1).tolerance.tolist() == [1, 0]
    assert elementwise(lambda x: ms.where(ms.exp(x) < 1, 5, 9), 0, 1).tolerance[1] == 0
    exact = elementwise(lambda x: (x * 10).astype("int32"), 0.7, 0.3)
    assert exact.value.tolist() == [7, 3] and not exact.tolerance.any()


def test_overflow_happens_in_the_narrow_type():
    expected = elementwise(lambda x: 1 / (1 + ms.exp(x)), 100, -200)
    assert expected.value.tolist() == [0, 1] and (expected.tolerance < 1e-6).all()
    squares = elementwise(lambda x: x * x, 300, dtype="float16")
    assert squares.mismatch(np.array([np.inf])) is None and squares.mismatch(np.array([65504.0]))


def test_nan_and_infinity_must_be_where_they_belong():
    expected = elementwise(ms.log, -1, 0, 2)
    right = np.log(np.array([-1, 0, 2], np.float32))
    assert expected.mismatch(right) is None
    for position, value in [(0, 0), (1, np.inf), (1, np.nan), (2, np.nan), (2, np.inf)]:
        assert expected.mismatch(np.where(np.arange(3) == position, value, right))
    assert "shape" in expected.mismatch(right[:2])


def test_the_sign_of_a_computed_zero_is_open():
    assert elementwise(lambda x: 1 / ms.maximum(x, 0), -0.0, 2).tolerance.tolist() == [np.inf, 0]
    assert elementwise(lambda x: 1 / x, -0.0).mismatch(np.array([np.inf]))


def test_a_masked_infinity_stays_out_of_a_contraction():
    X, k = ms.placeholder(4), ms.reduce_axis(4)
    dag = ms.ComputeDAG([X], [ms.compute(4, lambda i: ms.sum(ms.where(k <= i, X[k] * X[k], 0), k))])
    assert evaluate(dag, [np.array([1, 2, np.inf, 3], np.float32)])[0].tolist() == [1, 5, np.inf, np.inf]


def test_products_use_one_blas_thread_and_leave_the_limit_as_it_was(monkeypatch):
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
    product, seen = contraction._matrix_product, set()

    def watched(*arguments):
        seen.update(pool["num_threads"] for pool in blas.info())
        return product(*arguments)

    monkeypatch.setattr(contraction, "_matrix_product", watched)
    with blas.limit(limits=2):
        evaluate(ms.workload("matmul:m=8,n=8,k=8"), [np.ones((8, 8), np.float32)] * 2)
        assert {pool["num_threads"] for pool in blas.info()} == {2}
    assert seen == {1}


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("sizes", [(3, 4, 5, 6), (6, 5, 4, 3), (2, 1, 7, 9)])
def test_a_sum_over_axes_that_some_factors_lack(dtype, sizes):
    a, b, c = (ms.placeholder(sizes[n : n + 2], dtype) for n in range(3))
    j, k, unused = map(ms.reduce_axis, (*sizes[1:3], 3))
    chain = ms.compute((sizes[0], sizes[3]), lambda i, m: ms.sum(a[i, j] * b[j, k] * c[k, m], [j, k, unused]))
    most, rng = 2**62 if dtype == "int64" else 9, np.random.default_rng(0)
    x, y, z = (rng.integers(most, size=each.shape).astype(dtype) for each in (a, b, c))
    assert np.array_equal(evaluate(ms.ComputeDAG([a, b, c], chain), [x, y, z])[0], 3 * x @ y @ z)


def test_unspecified_conversions_accept_anything():
    expected = elementwise(lambda x: x.astype("int8") + 1, np.nan, 300, -3.9)
    assert expected.tolerance.tolist() == [np.inf, np.inf, 0] and expected.value[2] == -2


@pytest.mark.parametrize("dtype", ["int64", "uint64", "int8"])
def test_integer_products_wrap_exactly(dtype):
    dag = ms.workload(f"matmul:m=3,n=4,k=5,dtype={dtype}")
    a, b = (np.random.default_rng(1).integers(2**62, size=t.shape).astype(dtype) for t in dag.inputs)
    (expected,) = expect(dag, [a, b])
    assert not is_float(expected.value.dtype.name) and expected.mismatch(a @ b) is None
    assert expected.mismatch(a @ b + 1)
