import math
from functools import partial

import numpy as np
import pytest

import ray_msched as ms
from ray_msched.ir.reference import evaluate, expect
from tests.ir.simulate import simulate

A = ms.placeholder((4, 3), name="A")
a = np.arange(12, dtype=np.float32).reshape(4, 3)
k = ms.reduce_axis(3, name="k")


def run(inputs, output, *arrays):
    """The reference's result, once the normal form has been seen to agree with it."""
    dag = ms.ComputeDAG(inputs, [output])
    assert expect(dag, arrays)[0].mismatch(simulate(dag, arrays)[0]) is None
    return evaluate(dag, arrays)[0]


def test_any_callable_names_the_axes():
    def scaled(row, column, scale=2):
        return A[row, column] * scale

    def names(function):
        return [axis.name for axis in ms.compute((4, 3), function).axes]

    assert names(scaled) == names(partial(scaled, scale=3)) == ["row", "column"]
    assert names(lambda *i: A[i]) == ["i0", "i1"]
    assert names(lambda n, *rest: A[n, *rest]) == ["n", "rest0"]
    assert names(ms.maximum) == ["x", "y"]


def test_rank_zero():
    X, r = ms.placeholder(10), ms.reduce_axis(10)
    total = run([X], ms.compute((), lambda: ms.sum(X[r], axis=r)), np.arange(1, 11, dtype=np.float32))
    assert total.shape == () and total == 55
    S, T = ms.placeholder(()), ms.placeholder(())
    assert run([S, T], ms.compute((), lambda: S[()] + T[()]), np.float32(2), np.float32(3)) == 5


def test_no_input():
    assert run([], ms.compute(4, lambda i: 2 * i)).tolist() == [0, 2, 4, 6]


def test_empty_axes():
    X, Y, r = ms.placeholder((2, 0)), ms.placeholder((0, 3)), ms.reduce_axis(0)
    x, y = np.zeros((2, 0), np.float32), np.zeros((0, 3), np.float32)
    product = ms.compute((2, 3), lambda i, j: ms.sum(X[i, r] * Y[r, j], r))
    assert run([X, Y], product, x, y).tolist() == [[0, 0, 0]] * 2
    assert run([X], ms.compute((0, 0), lambda i, j: X[0, j]), x).shape == (0, 0)
    assert run([A], ms.compute((0, 9), lambda i, j: 1 + ms.sum(A[j, k], k)), a).shape == (0, 9)


def test_offsets_above_two_to_the_31():
    X = ms.placeholder((65537, 32768), "int8")
    x = np.zeros(X.shape, np.int8)  # its pages are never touched
    x[-1, -1] = 7
    (y,) = evaluate(ms.ComputeDAG([X], [ms.compute(2, lambda i: X[i * 65536, 32767])]), [x])
    assert y.tolist() == [0, 7]


def test_a_reduce_axis_can_be_reused_even_inside_itself():
    def softmax(i, j):
        peak = ms.max(A[i, k], axis=k)
        return ms.exp(A[i, j] - peak) / ms.sum(ms.exp(A[i, k] - peak), axis=k)

    powers = np.exp(a - a.max(1, keepdims=True))
    np.testing.assert_allclose(
        run([A], ms.compute((4, 3), softmax), a), powers / powers.sum(1)[:, None], 1e-6
    )


def test_reductions_inside_each_other():
    r = ms.reduce_axis(4)
    nested = ms.compute(3, lambda j: 1 + ms.min(ms.sum(A[r, k] * A[r, j], k) - A[r, 0], r))
    assert (run([A], nested, a) == 1 + (a.sum(1)[:, None] * a - a[:, :1]).min(0)).all()


def test_reductions_keep_their_operands_type():
    X, r = ms.placeholder(3, "int8"), ms.reduce_axis(3)
    x = np.array([100, 100, 0], np.int8)
    assert run([X], ms.compute((), lambda: ms.sum(X[r], r)), x) == np.int8(-56)
    assert run([X], ms.compute((), lambda: ms.sum(X[r] > 0, r)), x).item() is True
    assert run([X], ms.compute((), lambda: ms.min(X[r] > 0, r)), x).item() is False
    assert run([X], ms.compute((), lambda: ms.sum(2, r)), x) == 6


def test_half_precision_accumulates_in_float32():
    X, r = ms.placeholder(4096, "float16"), ms.reduce_axis(4096)
    assert run([X], ms.compute((), lambda: ms.sum(X[r] * X[r], r)), np.ones(4096, np.float16)) == 4096


def test_dtypes_may_be_given_as_types():
    assert [ms.placeholder(1, dtype).dtype for dtype in (np.int8, np.dtype("f2"), float, bool)] == [
        "int8",
        "float16",
        "float64",
        "bool",
    ]


OTHER = ms.compute(4, lambda row: A[row, 0])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ms.compute(4, lambda i: A[i, k]), "axis k.*ms.sum"),
        (lambda: ms.compute(4, lambda i: A[OTHER.axes[0], 0]), "axis row.*another compute"),
        (lambda: ms.compute(4, lambda i: A[i]), "takes 2 indices, not 1"),
        (lambda: ms.compute((4, 3), lambda i: 0), "has 2 axes, but its function takes"),
        (lambda: ms.compute(4, lambda i: A[i / 2, 0]), "float64.*//"),
        (lambda: ms.compute(4, lambda i: A[i > 1, 0]), "is bool"),
        (lambda: ms.compute(4, lambda i: A[i, :]), "one element at a time"),
        (lambda: ms.compute(4, lambda i: A[i, 0] if i else 0), "ms.where"),
        (lambda: ms.compute(4, lambda i: max(A[i, 0], 0)), "ms.maximum"),
        (lambda: ms.compute(4, lambda i: 0 < i < 3), "no truth value"),
        (lambda: ms.compute(4, lambda i: math.exp(A[i, 0])), "ms.exp"),
        (lambda: ms.compute(4, lambda i: [1, 2, 3, 4][i]), "not a number"),
        (lambda: ms.compute(4, lambda i: A), "index tensors"),
        (lambda: ms.compute(4, lambda i: None), "got a NoneType"),
        (lambda: ms.compute(4, lambda i: A[i, 0] * np.ones(2)), "ms.placeholder"),
        (lambda: ms.compute(4, lambda i: ms.sum(A[i, 0], axis=i)), "ms.reduce_axis"),
        (lambda: ms.compute(4, A), "needs a function"),
        (lambda: ms.max(A[0, 0], 0), "ms.maximum"),
        (lambda: ms.sum(A[0, k], [k, k]), "twice"),
        (lambda: ms.max(A[0, 0], ms.reduce_axis(0)), "empty axis"),
        (lambda: A[0, 0] & 1, "integers or bools"),
        (lambda: A[0, 0].astype("int8") + 300, "300 does not fit in int8"),
        (lambda: list(A), "cannot be iterated"),
        (lambda: A + A, "whole tensor"),
        (lambda: ms.placeholder((4, -1)), "not a shape"),
        (lambda: ms.placeholder((4.0,)), "not a shape"),
        (lambda: ms.placeholder(4, "complex64"), "not a supported dtype"),
        (lambda: ms.placeholder(4, name=7), "name is a string"),
        (lambda: ms.reduce_axis((0, 4)), "whole number"),
        (lambda: ms.ComputeDAG([], [OTHER]), "placeholder A.*not among the inputs"),
        (lambda: ms.ComputeDAG([A, A], [OTHER]), "listed twice"),
        (lambda: ms.ComputeDAG([OTHER], [OTHER]), "cannot be an input"),
        (lambda: ms.ComputeDAG([A], []), "needs an output"),
        (lambda: ms.ComputeDAG([a], [OTHER]), "ndarray"),
        (lambda: evaluate(ms.ComputeDAG(A, OTHER), [a.T]), r"must be float32 of shape \(4, 3\)"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(ms.Error, match=message):
        mistake()
