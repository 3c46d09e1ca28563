"""Types and values against NumPy itself, over every dtype and operator."""

import operator
from itertools import product

import numpy as np
import pytest

import ray_msched as ms
from ray_msched.ir.dtypes import DTYPES, integer_range, is_float, numpy_dtype
from ray_msched.ir.expr import Op, post_order
from ray_msched.ir.reference import expect

OPERATORS = "add sub mul truediv floordiv mod lt le gt ge eq ne and_ or_ xor lshift rshift".split()  # noqa: SIM905
BINARY = {name: (getattr(operator, name),) * 2 for name in OPERATORS} | {
    "maximum": (ms.maximum, np.maximum),
    "minimum": (ms.minimum, np.minimum),
}
UNARY = {"neg": (operator.neg,) * 2, "invert": (operator.invert,) * 2, "builtin abs": (abs, abs)} | {
    name: (getattr(ms, name), getattr(np, name))
    for name in ("abs", "floor", "round", "exp", "log", "sqrt", "sin", "cos", "tanh")
}
SCALARS = [
    True,
    3,
    -2,
    300,
    2**63,
    2**70,
    0.1,
    1e39,
    np.float32(0.1),
    np.float64(2.5),
    np.int16(-3),
    np.uint64(7),
]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def samples(dtype):
    if is_float(dtype):
        values = [0, 1, -1, 0.3, 2.5, -7.75, 100, np.inf, np.nan]
    else:
        low, high = integer_range(dtype)
        values = [min(max(value, low), high) for value in (0, 1, -1, 2, 3, -7, 100, low, high)]
    return np.array(values, numpy_dtype(dtype))


def check(functions, symbolic, arrays, shape, operands):
    """`symbolic(*axes)` and `operands` are the same operands, for us and for NumPy."""
    outputs, wanted = [], []
    for name, (ours, theirs) in functions.items():

        def body(*i, ours=ours):
            return ours(*symbolic(*i))

        try:
            wanted.append(theirs(*operands))
        except (TypeError, OverflowError):
            with pytest.raises(ms.Error):
                ms.compute(shape, body)
            continue
        outputs.append(ms.compute(shape, body, f"{name} of {[getattr(x, 'dtype', x) for x in operands]}"))
        assert outputs[-1].dtype == wanted[-1].dtype.name, outputs[-1].name
        for node in post_order(outputs[-1].body):
            if isinstance(node, Op):
                assert len({arg.dtype for arg in node.args[node.op == "where" :]}) == 1
    if outputs:
        dag = ms.ComputeDAG(list(arrays), outputs)
        for expected, want in zip(expect(dag, list(arrays.values())), wanted, strict=True):
            assert expected.mismatch(want) is None


@pytest.mark.parametrize("left", DTYPES)
def test_two_tensors(left):
    for right in DTYPES:
        a, b = samples(left), samples(right)
        A, B = ms.placeholder(9, left), ms.placeholder(9, right)
        check(BINARY, lambda i, j, A=A, B=B: (A[i], B[j]), {A: a, B: b}, (9, 9), (a[:, None], b))


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype != "bfloat16"])
def test_a_tensor_and_a_scalar_on_either_side(dtype):
    a, A = samples(dtype), ms.placeholder(9, dtype)
    for scalar in SCALARS:
        functions = BINARY
        if dtype == "bool" and scalar in (2**63, 2**70):  # NumPy compares other integers by value, not bools
            functions = {name: pair for name, pair in BINARY.items() if len(name) != 2}
        check(functions, lambda i, s=scalar: (A[i], s), {A: a}, (9,), (a, scalar))
        check(functions, lambda i, s=scalar: (s, A[i]), {A: a}, (9,), (scalar, a))


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_operand(dtype):
    a, A = samples(dtype), ms.placeholder(9, dtype)
    check(UNARY, lambda i: (A[i],), {A: a}, (9,), (a,))
    casts = {to: (lambda x, to=to: x.astype(numpy_dtype(to)),) * 2 for to in DTYPES}
    check(casts, lambda i: (A[i],), {A: a}, (9,), (a,))


def test_powers():
    for left, right in product(DTYPES, DTYPES):
        a, b = samples(left), np.arange(4).astype(numpy_dtype(right))
        A, B = ms.placeholder(9, left), ms.placeholder(4, right)
        power = {"pow": (operator.pow, np.power)}
        check(power, lambda i, j, A=A, B=B: (A[i], B[j]), {A: a, B: b}, (9, 4), (a[:, None], b))
    with pytest.raises(ms.Error, match="negative power"):
        ms.placeholder(3, "int32")[0] ** -1


def test_where_promotes_its_arms():
    test = ms.placeholder(1, "bool")[0]
    arms = [dtype for dtype in DTYPES if dtype != "bfloat16"] + [True, 0, 1.0]
    for pair in product(arms, arms):
        ours = [ms.placeholder(1, arm)[0] if isinstance(arm, str) else arm for arm in pair]
        theirs = [np.zeros(1, arm) if isinstance(arm, str) else arm for arm in pair]
        assert ms.where(test, *ours).dtype == np.where([True], *theirs).dtype.name


def test_python_scalars_are_weak_beside_bfloat16():
    x = ms.placeholder(1, "bfloat16")[0]
    results = (x * 0.1, 1000 + x, ms.maximum(x, 0), ms.where(x > 0, x, 0.0), x**2, ms.erf(x))
    assert {result.dtype for result in results} == {"bfloat16"}
    assert (x * 0.1).args[1].value == 0.10009765625
    assert (x * np.float32(2)).dtype == "float32"


def test_scalars_alone_and_axes_take_the_default_types():
    bodies = [lambda i: 1.5, lambda i: 2, lambda i: True, lambda i: i, lambda i: i / 2, lambda i: ms.sqrt(4)]
    dtypes = [ms.compute(3, body).dtype for body in bodies]
    assert dtypes == ["float64", "int64", "bool", "int64", "float64", "float64"]
