"""Running a schedule in this process, and comparing it with the reference."""

import numpy as np

from ray_msched.codegen import generate
from ray_msched.ir.dtypes import numpy_dtype
from ray_msched.ir.reference import expect
from ray_msched.runtime import Kernel, compile_program
from ray_msched.target import resolve_target


def source(sch):
    return generate(sch, resolve_target(threads=2)).source


def built(sch):
    return Kernel(compile_program(generate(sch, resolve_target(threads=2))), sch.dag)


def run(sch, *inputs):
    """The one output, written over poison."""
    (output,) = sch.dag.outputs
    poisoned = np.full(output.shape, 77, numpy_dtype(output.dtype))
    arrays = [np.asarray(a, numpy_dtype(t.dtype)) for a, t in zip(inputs, sch.dag.inputs, strict=True)]
    return built(sch)(*arrays, out=poisoned)


def check(sch):
    """On small integers, whose sums are exact."""
    rng = np.random.default_rng(0)
    inputs = [np.asarray(rng.integers(-3, 4, t.shape), numpy_dtype(t.dtype)) for t in sch.dag.inputs]
    (expected,) = expect(sch.dag, inputs)
    assert expected.mismatch(run(sch, *inputs)) is None
