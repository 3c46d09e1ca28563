"""Deep expressions and long DAGs need no recursion, and cost in proportion to their size."""

import sys

import numpy as np
import pytest

import ray_msched as ms
from ray_msched.codegen import generate
from ray_msched.target import Target
from tests.codegen.running import run

STEPS = {
    "arithmetic": lambda value, x, i: value + x[i],
    "selection": lambda value, x, i: ms.where(value > 3, x[i], value),
    "gather": lambda value, x, i: x[value],
}


def deep(step, depth):
    x = ms.placeholder(8, "int64")

    def body(i):
        value = x[i]
        for _ in range(depth):
            value = STEPS[step](value, x, i)
        return value

    sch = ms.Schedule(ms.ComputeDAG([x], [ms.compute(8, body)]))
    sch.vectorize(sch.get_loops(sch.get_stage(0))[0])
    return sch


def deep_index(depth):
    x = ms.placeholder(8)

    def body(i):
        index, test = i, i >= 0
        for _ in range(depth):
            index, test = index + 1, test & (i < 7)
        return ms.where(test, x[index - depth + 1], 0)

    return ms.Schedule(ms.ComputeDAG([x], [ms.compute(8, body)]))


def long(count):
    tensors = [ms.placeholder((3, 4))]
    for _ in range(count):
        tensors.append(ms.compute((3, 4), lambda i, j: tensors[-1][i, j] + 1))
    return ms.Schedule(ms.ComputeDAG(tensors[:1], tensors[-1:]))


def under_one_loop(count):
    sch = long(count)
    row, _ = sch.get_loops(sch.get_stage(count - 1))
    for number in reversed(range(count - 1)):
        sch.compute_at(stage := sch.get_stage(number), row)
        sch.unroll(sch.get_loops(stage)[1])
    return sch


def calls(make, size):
    count = 0

    def tally(*_):
        nonlocal count
        count += 1

    sys.setprofile(tally)
    try:
        generate(make(size), Target())
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    ("make", "largest"),
    [
        (lambda size: deep("arithmetic", size), 1990),
        (lambda size: deep("selection", size), 995),
        (lambda size: deep("gather", size), 1990),
        (deep_index, 1990),
        (long, 1000),
        (under_one_loop, 1000),
    ],
)
def test_cost_is_linear_up_to_the_limits(make, largest):
    assert calls(make, 200) < 11 * calls(make, 20)
    assert "ms_run" in generate(make(largest), Target()).source


def test_a_deep_expression_compiles_and_is_right():
    assert run(deep("arithmetic", 1990), np.arange(8)).tolist() == (np.arange(8) * 1991).tolist()
    assert run(deep_index(1990), np.arange(8)).tolist() == [1, 2, 3, 4, 5, 6, 7, 0]


def test_stages_nest_only_so_deep():
    sch = long(30)
    with pytest.raises(ms.IllegalStep, match="nest at most 24 deep"):
        for number in reversed(range(29)):
            sch.compute_at(sch.get_stage(number), sch.get_loops(sch.get_stage(number + 1))[1])
    assert (run(sch, np.zeros((3, 4))) == 30).all()
