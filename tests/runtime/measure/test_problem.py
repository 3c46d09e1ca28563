import pickle
import time

import numpy as np
import pytest
import torch

from ray_msched import ir
from ray_msched.errors import Error
from ray_msched.runtime import Kernel, Problem, check_reference, compile_program, race
from tests.runtime.programs import weighted


def elementwise(function, dtype="float32"):
    x = ir.placeholder((200,), dtype, name="x")
    return ir.ComputeDAG([x], [ir.compute((200,), lambda i: function(x[i]), name="y")])


def test_a_problem_is_seeded_small_and_keyed_by_its_data():
    dag, x = elementwise(ir.exp), np.ones(200, "float32")
    problem = Problem(dag, seed=3)
    size = len(pickle.dumps(problem))
    arrays = problem.arrays()
    assert len(pickle.dumps(problem)) == size
    assert np.array_equal(pickle.loads(pickle.dumps(problem)).arrays(), arrays)
    keys = [Problem(dag, *rest).key for rest in [(3,), (4,), (3, [x]), (3, [2 * x]), (3, [torch.ones(200)])]]
    assert (keys[0], keys[2], len(set(keys))) == (problem.key, keys[4], 4)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (ir.log, "float32"),
        (lambda x: ir.sqrt(x - 5), "float32"),
        (lambda x: ir.floor(ir.abs(x)), "float32"),
        (lambda x: x > 1000, "int32"),
        (lambda x: x * x, "uint8"),
        (lambda x: ~x, "bool"),
        (ir.tanh, "bfloat16"),
    ],
)
def test_inputs_are_drawn_again_until_the_reference_says_something(function, dtype):
    case = Problem(elementwise(function, dtype)).cases[0]
    value = case.expected[0].value
    assert case.inputs[0].dtype.name == dtype
    assert np.isfinite(value).mean() > 0.8
    assert len(np.unique(value[np.isfinite(value)])) > 1


def test_indices_are_valid_and_varied_through_stages_and_arithmetic():
    table, ids = ir.placeholder((1000, 3)), ir.placeholder((50,), "int64")
    doubled = ir.compute((50,), lambda i: 2 * ids[i] + 1)
    dag = ir.ComputeDAG([table, ids], [ir.compute((50, 3), lambda i, j: table[doubled[i], j])])
    for case in Problem(dag).cases:
        assert 100 < case.inputs[1].max() < 500


@pytest.mark.parametrize("inputs", [[], np.ones(200, "float32"), [np.ones(3, "float32")], [np.ones(200)]])
def test_bad_inputs_are_explained(inputs):
    with pytest.raises(Error, match="inputs"):
        Problem(elementwise(ir.exp), inputs=inputs)


@pytest.mark.parametrize("function", [lambda x: 1 / (1 + np.exp(-x.astype("float64"))), torch.sigmoid])
def test_a_users_function_may_use_numpy_or_torch_and_another_formula(function):
    dag = elementwise(lambda x: ir.tanh(x / 2) / 2 + 0.5)
    assert check_reference(dag, function, Problem(dag)) is None


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.exp(x) * 1.001, "disagree"),
        (lambda x: np.exp(x)[:5], "shape"),
        (lambda x: (x, x), "2 result"),
        (lambda x: None, "NoneType"),
        (lambda: 0, "TypeError"),
    ],
)
def test_a_function_that_differs_is_refused(function, message):
    dag = elementwise(ir.exp)
    with pytest.raises(Error, match=message):
        check_reference(dag, function, Problem(dag))


def test_a_race_gives_a_bound_kernel_the_other_inputs():
    x = np.ones(64, "float32")
    kernel = Kernel(compile_program(weighted())).with_constants({"w": x})
    ours, theirs = race(kernel, lambda x, w: time.sleep(0.003), [x, x])
    assert (ours >= 200e-6, theirs >= 0.003) == (True, True)
