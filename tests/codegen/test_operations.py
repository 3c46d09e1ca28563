"""Every operation on every type, one element at a time and on vectors, against NumPy."""

import math
from itertools import product

import numpy as np
import pytest

import ray_msched as ms
from ray_msched.codegen import generate
from ray_msched.ir.dtypes import DTYPES, FLOATS, HALF_FLOATS, float_info, integer_range, is_float, numpy_dtype
from ray_msched.ir.promotion import BINARY, MATHS, UNARY, apply
from ray_msched.ir.reference.operations import FUNCTIONS
from ray_msched.target import Target, probe_cpu
from tests.fuzz.standalone import Executable, Toolchain

HERE = Toolchain(probe_cpu().isa)
OTHERS = [Toolchain("x86-64"), Toolchain("x86-64-v4"), Toolchain("armv8-a"), Toolchain(HERE.isa, "clang")]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def edges(dtype):
    if dtype == "bool":
        return np.array([False, True, True])
    if is_float(dtype):
        info = float_info(dtype)
        sizes = [0, info.smallest_subnormal, info.smallest_normal, 0.1, 0.5, 1, 1.5, 2.5, 3, 100, 255.5]
        sizes = np.array([*map(float, sizes), 1 / float(info.eps) + 1, 2.0**31, float(info.max), np.inf])
        return np.array([*sizes, *-sizes, np.nan]).astype(numpy_dtype(dtype))
    low, high = integer_range(dtype)
    bits = 8 * numpy_dtype(dtype).itemsize
    values = [
        low,
        low + 1,
        -bits,
        -7,
        -2,
        -1,
        0,
        1,
        2,
        3,
        7,
        bits - 1,
        bits,
        bits + 1,
        high // 2 + 1,
        high - 1,
        high,
    ]
    return np.array([value for value in values if low <= value <= high], dtype)


def evaluated(functions, arrays, toolchain, vectorised):
    """Each function of the arrays' elements, as generated code computes it."""
    inputs = [ms.placeholder(array.shape, array.dtype) for array in arrays]
    outputs = [ms.compute(arrays[0].shape, lambda i, f=f: f(*(x[i] for x in inputs))) for f in functions]
    sch = ms.Schedule(ms.ComputeDAG(inputs, outputs))
    for number in range(len(outputs)) if vectorised else ():
        sch.vectorize(sch.get_loops(sch.get_stage(number))[0])
    with Executable([generate(sch, Target(isa=toolchain.isa))], toolchain) as executable:
        return executable.run(0, arrays)[1]


def whole_vectors(array):
    """Long enough to become a loop with no tail, which is the quickest to compile."""
    return np.resize(array, max(1024, -(-array.size // 64) * 64))


def assert_same(actual, expected, what, zero_has_a_sign=True):
    np.testing.assert_array_equal(actual.astype(float), expected.astype(float), err_msg=what)
    if expected.dtype.kind in "iu":
        np.testing.assert_array_equal(actual, expected, err_msg=what, strict=True)
    elif zero_has_a_sign:
        zeros = expected == 0
        assert np.array_equal(*(np.signbit(each[zeros].astype(float)) for each in (actual, expected))), what


def ulps(actual, exact, dtype):
    """The greatest error. What overflows or is NaN must do so exactly."""
    info, nearest = float_info(dtype), exact.astype(numpy_dtype(dtype)).astype(float)
    finite = np.isfinite(nearest)
    np.testing.assert_array_equal(actual[~finite].astype(float), nearest[~finite])
    exponent = np.frexp(np.maximum(abs(exact[finite]), float(info.smallest_normal)))[1]
    return np.max(abs(actual[finite].astype(float) - exact[finite]) / np.ldexp(float(info.eps), exponent - 1))


def defined_on(dtype):
    x, found = ms.placeholder((), dtype)[()], {}
    for op in (*UNARY, *BINARY):
        try:
            found[op] = apply(op, *[x] * (1 if op in UNARY else 2)).dtype
        except ms.Error:
            continue
    # The maths of an integer is a cast and then that of a float.
    return {op: result for op, result in found.items() if is_float(dtype) or op not in MATHS}


def check_operations(dtype, toolchain, vectorised):
    a, b = (whole_vectors(each.ravel()) for each in np.meshgrid(edges(dtype), edges(dtype)))
    ops, casts = defined_on(dtype), [other for other in DTYPES if other != dtype]
    functions = [lambda x, y, op=op: apply(op, *(x, y)[: 1 if op in UNARY else 2]) for op in ops]
    functions += [lambda x, y, other=other: x.astype(other) for other in casts]
    functions += [
        lambda x, y: ms.where(x, y, x),
        lambda x, y: ms.maximum(x, True),
        lambda x, y: ms.minimum(x, True),
    ]
    results = iter(evaluated(functions, [a, b], toolchain, vectorised))
    for (op, result_type), actual in zip(ops.items(), results, strict=False):
        operands = (a,) if op in UNARY else (a, b)
        if op in MATHS or (op == "pow" and is_float(dtype)):
            exact = FUNCTIONS[op](*(each.astype(float) for each in operands))
            assert ulps(actual, exact, dtype) <= (0.5001 if op == "sqrt" else 4), op
        elif op == "pow":  # NumPy refuses a negative exponent
            assert_same(actual[b >= 0], np.power(a[b >= 0], b[b >= 0]), op)
        elif op in ("floor", "round") and not is_float(dtype):
            assert_same(actual, a.astype(numpy_dtype(result_type)), op)
        else:
            assert_same(actual, FUNCTIONS[op](*operands), op, op not in ("maximum", "minimum"))
    for other, actual in zip(casts, results, strict=False):
        specified = np.ones(a.shape, bool)
        if is_float(dtype) and other not in (*FLOATS, "bool"):
            low, high = integer_range(other)
            specified = (np.trunc(a.astype(float)) >= low) & (a.astype(float) < high + 1)
        assert_same(actual[specified], a[specified].astype(numpy_dtype(other)), f"cast to {other}")
    for expected in np.where(a.astype(bool), b, a), np.maximum(a, True), np.minimum(a, True):
        assert_same(next(results), expected, "where, maximum or minimum")


@pytest.mark.parametrize(("dtype", "vectorised"), list(product(DTYPES, [False, True])))
def test_edge_values(dtype, vectorised):
    check_operations(dtype, HERE, vectorised)


@pytest.mark.parametrize("toolchain", OTHERS, ids=repr)
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_edge_values_elsewhere(dtype, toolchain):
    check_operations(dtype, toolchain, vectorised=True)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64"])
def test_constant_shifts_and_divisors(dtype):
    bits, a = 8 * numpy_dtype(dtype).itemsize, whole_vectors(edges(dtype))
    cases = [*product(["shl", "shr"], [0, 3, bits - 1, bits]), *product(["floordiv", "mod"], [0, 3])]
    results = evaluated([lambda x, op=op, by=by: apply(op, x, by) for op, by in cases], [a], HERE, True)
    for (op, by), actual in zip(cases, results, strict=True):
        assert_same(actual, FUNCTIONS[op](a, by), f"{op} by {by}")


def maths_errors(toolchain, stride):
    """In ulps, over every `stride`-th float32."""
    x = whole_vectors(np.arange(0, 2**32, stride).astype("uint32").view("float32"))
    ops = ("exp", "log", "tanh", "erf")
    results = evaluated([getattr(ms, op) for op in ops], [x], toolchain, vectorised=True)
    return {
        op: ulps(y, FUNCTIONS[op](x.astype(float)), "float32") for op, y in zip(ops, results, strict=True)
    }


@pytest.mark.parametrize("toolchain", [HERE, Toolchain("x86-64")], ids=["here", "without fma"])
def test_vector_maths_is_within_4_ulps_at_every_exponent(toolchain):
    errors = maths_errors(toolchain, stride=2039)
    assert all(0 < error <= 4 for error in errors.values()), errors


@pytest.mark.parametrize("dtype", HALF_FLOATS)
@pytest.mark.parametrize(("toolchain", "vectorised"), [(HERE, True), (HERE, False), (OTHERS[0], True)])
def test_every_half_float_and_every_tie_between_two(dtype, toolchain, vectorised):
    halves = np.arange(2**16, dtype="uint16").view(numpy_dtype(dtype))
    exact = halves.astype(float)
    ties = (exact + np.roll(exact, -1)) / 2
    top = float(float_info(dtype).max)
    ties[abs(exact) == top] = np.array([1, -1]) * (
        top + math.ulp(top) * 2.0**51 * float(float_info(dtype).eps)
    )
    singles, doubles = (
        np.concatenate(
            [
                exact.astype(wide),
                ties.astype(wide),
                *(np.nextafter(ties.astype(wide), wide(end)) for end in (-np.inf, np.inf)),
            ]
        )
        for wide in (np.float32, np.float64)
    )
    functions = [
        lambda h, s, d: h.astype("float32"),
        lambda h, s, d: s.astype(dtype),
        lambda h, s, d: d.astype(dtype),
    ]
    widened, *narrowed = evaluated(functions, [np.tile(halves, 4), singles, doubles], toolchain, vectorised)
    assert_same(widened, np.tile(exact, 4), "to float32")
    for actual, wide in zip(narrowed, (singles, doubles), strict=True):
        assert_same(actual, wide.astype(halves.dtype), f"from {wide.dtype}")


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64", "float16", "float32", "float64"])
def test_reductions_across_lanes_see_every_position(dtype):
    one = np.nan if is_float(dtype) else 1
    x = np.where(np.eye(12, 11, dtype=bool), one, 0).astype(dtype)
    x = np.concatenate([x, ~x if x.dtype.kind != "f" else -1 - x])
    source, k = ms.placeholder(x.shape, dtype), ms.reduce_axis(11)
    outputs = [ms.compute(24, lambda i, op=op: op(source[i, k], k)) for op in (ms.sum, ms.max, ms.min)]
    sch = ms.Schedule(ms.ComputeDAG([source], outputs))
    for stage in [stage for stage in sch.state.stages if stage.is_reduction]:
        sch.vectorize(sch.get_loops(sch.get_stage(stage))[-1])
    with Executable([generate(sch, Target(isa=HERE.isa))], HERE) as executable:
        _, results = executable.run(0, [x])
    for actual, expected in zip(results, (x.sum(1, dtype=dtype), x.max(1), x.min(1)), strict=True):
        assert_same(actual, expected, dtype)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_every_nibble_becomes_its_float(dtype):
    x, values = ms.placeholder((256,), dtype), np.arange(256).astype(dtype)
    forms = [
        lambda v: (v & 15).astype("float32") - 8,
        lambda v: (v >> 4).astype("float32") - 3 - 2,
        lambda v: (v & 15).astype("float32") - 0.5,
        lambda v: (v >> 3).astype("float32"),
    ]
    sch = ms.Schedule(ms.ComputeDAG([x], [ms.compute((256,), lambda i, f=f: f(x[i])) for f in forms]))
    for output in sch.dag.outputs:
        sch.vectorize(sch.split(*sch.get_loops(sch.get_stage(output)), [None, 16])[1])
    np.testing.assert_array_equal(ms.build(sch)(values), [form(values) for form in forms])
