"""Long float32 sums do not drift, whatever the schedule, and the checker refuses one that does."""

import re

import numpy as np
import pytest

import ray_msched as ms
from ray_msched.codegen.nest import NestBuilder


def total(shape, axis):
    x, k = ms.placeholder(shape), ms.reduce_axis(shape[axis])
    kept = shape[:axis] + shape[axis + 1 :]
    return ms.ComputeDAG([x], [ms.compute(kept, lambda *i: ms.sum(x[*i[:axis], k, *i[axis:]], k))])


@pytest.mark.parametrize("schedule", [ms.Schedule, lambda dag: dag], ids=["plain loops", "default"])
@pytest.mark.parametrize(("shape", "axis"), [((2**24,), 0), ((3, 100_003), 1), ((100_003, 19), 0)])
def test_equal_terms_sum_as_well_as_pairwise(shape, axis, schedule):
    kernel = ms.build(schedule(total(shape, axis)))
    for value in np.float32([0.7, 0.1, 1 / 3]):
        np.testing.assert_allclose(kernel(np.full(shape, value)), float(value) * shape[axis], rtol=1e-6)


def test_a_long_product_errs_no_more_than_one_block():
    a, b = np.full((7, 50_001), 0.7, "f"), np.full((50_001, 33), 1.1, "f")
    np.testing.assert_allclose(ms.build("matmul:m=7,n=33,k=50001")(a, b), 0.77 * 50_001, rtol=1e-5)


def test_the_checker_catches_drift(monkeypatch):
    dag = total((2**16,), 0)
    problem = ms.runtime.Problem(dag)
    ms.runtime.check_kernel(ms.build(ms.Schedule(dag)), problem)
    monkeypatch.setattr(NestBuilder, "cuts_long_sums", False)
    drifting = ms.build(ms.Schedule(dag))
    with pytest.raises(ms.Error, match="On equal inputs"):
        ms.runtime.check_kernel(drifting, problem)
    with ms.runtime.Measurer() as measurer:
        assert measurer.measure(problem, drifting.artifact).status == "wrong"


def test_a_grouped_convolution_has_the_blocks_of_a_product():
    assert "double" not in ms.build("conv2d:h=8,w=8,ci=32,co=32,groups=2").source
    assert "double" in ms.build(ms.Schedule(total((4, 3 * 3 * 16), 1))).source


def test_blocks_of_zeros_are_skipped_whole():
    dag = ms.workload("conv2d_transpose:h=3,w=3,ci=160,co=8")
    kernel = ms.build(dag)
    ms.runtime.check_kernel(kernel, ms.runtime.Problem(dag))
    lines = [line for line in kernel.source.splitlines() if "% 2" not in line]
    parity = next(line for line in lines if re.search(r"if \(.*d\d_\d < 1", line))
    additions = [line for line in lines if re.search(r"wide\d.* \+ .*convert", line)]
    assert additions and min(map(depth, additions)) > depth(parity)


def depth(line):
    return len(line) - len(line.lstrip())
