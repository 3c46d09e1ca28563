"""NumPy's functions on expressions: those that we have work, and the others say what to write."""

import numpy as np
import pytest

import ray_msched as ms
from ray_msched.ir.reference import evaluate

A, K = ms.placeholder((4, 3)), ms.reduce_axis(3)
VALUES = np.arange(1, 13, dtype=np.float32).reshape(4, 3) / 4


@pytest.mark.parametrize(
    "function",
    [
        np.exp, np.log, np.sqrt, np.tanh, np.sin, np.abs, np.floor, np.rint, np.round, np.square, np.negative,
        lambda x: np.maximum(x, 1), lambda x: np.minimum(0.5, x), lambda x: np.power(x, 2),
        lambda x: np.where(np.logical_and(x > 1, np.less(x, 2)), x, 0), lambda x: np.clip(x, 1, None),
        lambda x: np.float64(2) - x, lambda x: np.float32(1) < x, lambda x: np.int8(3) / x,
        lambda x: np.mod(x, 2),
    ],
)  # fmt: skip
def test_it_gives_what_it_gives_on_an_array(function):
    (result,) = evaluate(ms.ComputeDAG([A], [ms.compute(A.shape, lambda *i: function(A[i]))]), [VALUES])
    np.testing.assert_allclose(result, function(VALUES), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda i: sum(A[i, K]), r"ms\.sum\(A\[i, k\], axis=k\)"),
        (lambda i: np.sum(A[i, K], axis=K), r"ms\.sum\(A\[i, k\], axis=k\)"),
        (lambda i: np.max(A[i, K]), r"ms\.max\("),
        (lambda i: VALUES[i], "ms.placeholder"),
        (lambda i: VALUES[i, 0], "ms.placeholder"),
        (lambda i: VALUES * A[i, 0], "ms.placeholder"),
        (lambda i: np.arctan(A[i, 0]), "np.arctan does not work on expressions. Write it with these: "),
        (lambda i: np.exp(A[i, 0], dtype="float64"), "astype"),
        (lambda i: np.exp(A), "whole tensor"),
        (lambda i: np.sum(A), "whole tensor"),
    ],
)
def test_a_first_mistake_says_what_to_write(mistake, advice):
    with pytest.raises(ms.Error, match=advice):
        ms.compute(4, mistake)
