"""DAGs with every operation and type, and specs that vary every parameter of the named workloads."""

import math
import random

import ray_msched as ms
from ray_msched.ir.dtypes import DTYPES
from ray_msched.ir.promotion import BINARY, UNARY
from ray_msched.operators import SUITE, list_workloads

_CHOICES = {
    "dtype": ["float16", "bfloat16", "float64", "int32"],
    "activation": ["none", "relu", "gelu", "silu", "sigmoid", "tanh"],
    "padding": [0, 2],
    "kernel": [1, 2, 5],
    "groups": [2, 32],
    "eps": [0.001],
}


def every_operation():
    dags = {"floats": _floats(), "integers": _integers(), "indexing": _indexing(), "types": _types()}
    stored = {name: dag.as_json() for name, dag in dags.items()}
    tensors = [tensor for dag in stored.values() for tensor in dag["structure"]["tensors"]]
    used = {node[0] for tensor in tensors for node in tensor.get("nodes", ())}
    missing = {*UNARY, *BINARY, "cast", "where", "sum", "max", "min"} - used
    assert not missing, f"no DAG has {missing}"
    return stored


def _elementwise(dtype, *functions):
    x, y = ms.placeholder((4,), dtype, "x"), ms.placeholder((4,), dtype, "y", constant=True)
    return ms.ComputeDAG([x, y], [ms.compute((4,), lambda i, f=f: f(x[i], y[i])) for f in functions])


def _floats():
    unary = (ms.exp, ms.log, ms.sqrt, ms.sin, ms.cos, ms.tanh, ms.erf, ms.floor, ms.round)
    return _elementwise(
        "float32",
        *(lambda x, y, f=f: f(x / 2) for f in unary),
        lambda x, y: ms.abs(-x + y) * 0.1,
        lambda x, y: ms.pow(x, y) - x // y + (-x) % y,
        lambda x, y: ms.maximum(x, y) / ms.minimum(x, y),
        lambda x, y: ms.where(x < y, -math.inf, ms.where(x > 5, math.nan, -0.0)),
    )


def _integers():
    return _elementwise(
        "int32",
        lambda x, y: (x - 5) // y * 10 + (x - 5) % y,
        lambda x, y: (x & y) + (x | y) * 8 + (x ^ ~y) * 64,
        lambda x, y: (x << y) - (-x >> 1),
        lambda x, y: (x <= y) & (x != 3) | (x == 7),
        lambda x, y: (x >= y) ^ ~(x > 2),
        lambda x, y: x.astype("uint64") + (2**63 + 1),
    )


def _indexing():
    x, rows = ms.placeholder((8, 3), name="x"), ms.placeholder((2,), "int64", "rows")
    scalar, empty = ms.placeholder((), name="scalar"), ms.placeholder((0,), name="empty")
    i, j, none = ms.reduce_axis(8, "i"), ms.reduce_axis(3, "j"), ms.reduce_axis(0)
    padded = ms.compute((5,), lambda c: ms.where((c >= 1) & (c < 4), x[2, c - 1], 0), "padded")
    outputs = [
        ms.compute((3,), lambda c: ms.sum(padded[c + j] * x[c, j], axis=j) / scalar[()], "window"),
        ms.compute((), lambda: ms.max(ms.min(x[i, j], axis=j), axis=i), "nested"),
        ms.compute((), lambda: ms.sum(x[i, j], axis=[j, i]) + ms.sum(empty[none], axis=none), "total"),
        ms.compute((2, 3), lambda r, c: x[rows[r], c], "gathered"),
        ms.reshape(x, (2, 6, 2)),
    ]
    return ms.ComputeDAG([x, rows, scalar, empty], outputs, "indexing, naïve")


def _types():
    inputs, k = [ms.placeholder((3,), dtype, dtype) for dtype in DTYPES], ms.reduce_axis(3)
    outputs = [ms.compute((), lambda x=x: ms.sum(x[k] * 3, axis=k)) for x in inputs]
    for x, y in zip(inputs, inputs[5:] + inputs[:5], strict=True):
        outputs.append(ms.compute((3,), lambda i, x=x, y=y: (x[i].astype(y.dtype) + y[i]).astype(x.dtype)))
    return ms.ComputeDAG(inputs, outputs)


def varied_specs():
    """The suite, and each operator as it is, with one parameter changed, and with several changed."""
    specs, rng = list(SUITE), random.Random(0)
    for name, parameters, _ in list_workloads():
        changes = [
            [f"{key}={value}" for value in _others(key, default)] for key, default in parameters.items()
        ]
        mixes = [[rng.choice(each) for each in changes if rng.random() < 0.5] for _ in range(8)]
        specs += [name, *(f"{name}:{change}" for each in changes for change in each)]
        specs += [f"{name}:{','.join(mix)}" for mix in mixes if mix]
    return list(filter(_is_valid, specs))


def _others(key, default):
    if key in _CHOICES:
        return [value for value in _CHOICES[key] if value != default]
    return [not default] if isinstance(default, bool) else [2] if default == 1 else [1]


def _is_valid(spec):
    try:
        ms.workload(spec)
    except ms.Error:
        return False
    return True
