"""`scan`, `argmax` and `argmin`: their values against NumPy, their errors, and their stored form."""

import json

import numpy as np
import pytest

import ray_msched as ms
from ray_msched.ir.reference import evaluate

RNG = np.random.default_rng(0)


def both_ways(dag, *inputs):
    stored = json.loads(json.dumps(dag.as_json()))
    again = ms.ComputeDAG.from_json(stored)
    assert (stored["version"], again.structural_hash) == (2, dag.structural_hash)
    return evaluate(again, inputs)[0], ms.build(again)(*inputs)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_decays_from_its_initial_tensor(reverse):
    a, x, first = ms.placeholder((9, 20)), ms.placeholder((9, 20)), ms.placeholder(20)
    h = ms.scan((9, 20), lambda previous, t, j: a[t, j] * previous[j] + x[t, j], first, reverse=reverse)
    inputs = [RNG.integers(-2, 3, each.shape).astype(np.float32) for each in (a, x, first)]
    wanted, state = np.empty((9, 20), np.float32), inputs[2]
    for t in range(9)[:: -1 if reverse else 1]:
        state = wanted[t] = inputs[0][t] * state + inputs[1][t]
    for found in both_ways(ms.ComputeDAG([a, x, first], h), *inputs):
        np.testing.assert_array_equal(found, wanted)


def test_a_step_may_read_all_of_the_last_one():
    w, k = ms.placeholder((5, 5), "int64"), ms.reduce_axis(5)
    powers = ms.scan((6, 5), lambda previous, t, j: ms.sum(previous[k] * w[k, j], k), initial=1)
    weights = RNG.integers(-2, 3, (5, 5))
    wanted = [np.linalg.matrix_power(weights, t + 1).sum(0) for t in range(6)]
    for found in both_ways(ms.ComputeDAG(w, powers), weights):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_positions_have_numpys_ties_and_nans(name):
    x, k = ms.placeholder((6, 37)), ms.reduce_axis(37)
    values = RNG.integers(0, 3, x.shape).astype(np.float32)
    values[1, [20, 30]], values[2], values[3], values[4, 36] = np.nan, -np.inf, np.inf, np.nan
    for found in both_ways(ms.ComputeDAG(x, ms.compute(6, lambda i: getattr(ms, name)(x[i, k], k))), values):
        assert (found.dtype, found.tolist()) == (np.int64, getattr(np, name)(values, 1).tolist())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: ms.scan((4, 3), lambda p, t, j: p[j], axis=2), "cannot run along axis 2"),
        (lambda x: ms.scan((4, 3), lambda p, t, j: p[j], initial=x), r"a tensor of shape \(3,\)"),
        (lambda x: ms.scan((4, 3), lambda p, t, j: p + x[t, j]), "Index it"),
        (lambda x: ms.scan((4, 3), lambda p, t, j: p[j + 1]), "may read outside"),
        (
            lambda x: ms.compute((), lambda: ms.argmax(x[0, 0], [ms.reduce_axis(2), ms.reduce_axis(2)])),
            "one axis",
        ),
    ],
)
def test_mistakes_are_named(make, message):
    x = ms.placeholder((4, 3))
    with pytest.raises(ms.Error, match=message):
        ms.ComputeDAG(x, make(x))


def test_a_scans_steps_stay_in_order():
    x = ms.placeholder((8, 8))
    sch = ms.Schedule(ms.ComputeDAG(x, ms.scan(x.shape, lambda p, t, j: p[(j + 1) % 8] + x[t, j])))
    t, j = sch.get_loops(sch.get_stage(0))
    for step in (lambda: sch.parallel(t), lambda: sch.reorder(j, t)):
        with pytest.raises(ms.IllegalStep, match="scan"):
            step()
