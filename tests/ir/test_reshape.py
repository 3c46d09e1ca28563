from itertools import product
from math import prod

import numpy as np
import pytest

import ray_msched as ms
from ray_msched.ir.affine import as_index
from ray_msched.ir.domain import Merge, Split, split
from ray_msched.ir.reference import evaluate


def run(source, output, array):
    return evaluate(ms.ComputeDAG([source], [output]), [array])[0]


@pytest.mark.parametrize(
    ("source", "target", "steps"),
    [
        ((2, 3, 4), (6, 4), "[merge(0)]"),
        ((12,), (2, 3, 2), "[split(0, outer 2), split(1, outer 3)]"),
        ((6, 4), (4, -1), "[merge(0), split(0, outer 4)]"),
        ((1, 2, 1, 4), (1, 8, 1), "[squeeze(2), merge(1), broadcast(2)]"),
        ((), (1, 1), "[broadcast(0), broadcast(1)]"),
    ],
)
def test_steps(source, target, steps):
    assert str(list(ms.reshape(ms.placeholder(source), target).steps)) == steps


def test_only_a_broadcast_is_squeezed_and_a_slice_is_merged():
    X = ms.placeholder((2, 5, 4))
    sliced = ms.compute((2, 1, 4), lambda i, j, k: X[i, j + 3, k])
    broadcast = ms.compute((2, 1, 4), lambda i, _, k: X[i, 3, k])
    assert str(list(ms.reshape(sliced, 8).steps)) == "[merge(0), merge(0)]"
    assert str(list(ms.reshape(broadcast, 8).steps)) == "[squeeze(1), merge(0)]"


@pytest.mark.parametrize("is_computed", [False, True])
def test_between_shapes_of_twelve_elements(is_computed):
    shapes = [s for rank in range(1, 5) for s in product((1, 2, 3, 4, 6, 12), repeat=rank) if prod(s) == 12]
    for source, target in list(product(shapes, shapes))[::37]:
        X = ms.placeholder(source, "int64")
        Y = ms.reshape(ms.compute(source, lambda *i, X=X: X[i]) if is_computed else X, target)
        assert all(as_index(index) is not None for index in Y.body.args)
        assert np.array_equal(run(X, Y, np.arange(12).reshape(source)), np.arange(12).reshape(target))


def test_the_flag_marks_what_the_reshape_touched_and_is_not_inherited():
    Y = ms.reshape(ms.placeholder((6, 4, 5)), (4, 6, 5))
    assert [type(transform) for transform in Y.transforms] == [Merge, Split]
    assert [domain.rfactor_product for domain in Y.root] == [True, True, False]
    assert [axis.domain.rfactor_product for axis in Y.axes] == [True, True, False]
    assert not split(Y.axes[0].domain, 2).inner.rfactor_product


def test_a_reshape_of_a_broadcast():
    X = ms.placeholder((4, 5), "int64")
    Y = ms.reshape(ms.compute((4, 5, 6), lambda i, j, _: X[i, j]), (40, 3))
    assert (run(X, Y, np.arange(20).reshape(4, 5)) == np.arange(40)[:, None] // 2).all()


def test_a_chain_and_a_reduction():
    X, x = ms.placeholder((12, 20), "int64"), np.arange(240).reshape(12, 20)
    Y = ms.reshape(ms.reshape(X, (3, 4, 4, 5)), (3, 16, 5))
    assert (run(X, ms.reshape(ms.compute(Y.shape, lambda *i: Y[i] ** 2), (12, 20)), x) == x**2).all()
    k = ms.reduce_axis(20)
    assert (run(X, ms.reshape(ms.compute(12, lambda i: ms.sum(X[i, k], k)), 12), x) == x.sum(1)).all()


def test_empty_and_impossible_shapes():
    X = ms.placeholder((2, 0, 4))
    assert run(X, ms.reshape(X, (0, 4)), np.zeros(X.shape, np.float32)).shape == (0, 4)
    assert ms.reshape(X, (-1, 2)).shape == (0, 2)
    for tensor, shape in [
        (X, (3,)),
        (X, (0, -1)),
        (ms.placeholder(6), (-1, -1)),
        (ms.placeholder(6), (4, -1)),
    ]:
        with pytest.raises(ms.Error, match="cannot reshape"):
            ms.reshape(tensor, shape)
