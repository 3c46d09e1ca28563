"""A simulated kernel: runs a DAG's stages in their own types, using the freedom that real kernels have."""

import math

import numpy as np

from ray_msched.ir.dtypes import is_float, numpy_dtype
from ray_msched.ir.expr import Axis, Const, Read, Reduce, is_op
from ray_msched.ir.reference.operations import FUNCTIONS

APPROXIMATE = ("exp", "log", "sin", "cos", "tanh", "erf")


def simulate(dag, inputs, seed=0):
    """Sums in a random order, fuses at random, and moves maths functions by up to three ulps.

    Fails if any read that is reached is out of bounds.
    """
    rng = np.random.default_rng(seed)
    arrays = dict(zip(dag.inputs, inputs, strict=True))
    with np.errstate(all="ignore"):
        for stage in dag.stages:
            arrays[stage] = _stage(stage, arrays, rng)
    return [arrays[result] for result in dag.results]


def _stage(stage, arrays, rng):
    reduced = isinstance(stage.body, Reduce)
    axes = [*stage.axes, *(stage.body.axes if reduced else ())]
    shape = [axis.extent for axis in axes]
    grid = dict(zip(axes, np.indices(shape).reshape(len(axes), math.prod(shape)), strict=True))
    values = _value(stage.body.source if reduced else stage.body, grid, math.prod(shape), arrays, rng)
    if reduced:
        terms = rng.permuted(values.reshape(math.prod(stage.shape), -1), axis=1)
        combine = {"sum": np.add, "max": np.maximum, "min": np.minimum}[stage.body.op]
        values = combine.accumulate(terms, axis=1, dtype=terms.dtype)[:, -1]
    assert values.dtype == numpy_dtype(stage.dtype)
    return values.reshape(stage.shape)


def _value(node, grid, count, arrays, rng):
    dtype = numpy_dtype(node.dtype)

    def value(expr, keep=None):
        if keep is None:
            return _value(expr, grid, count, arrays, rng)
        return _value(expr, {axis: at[keep] for axis, at in grid.items()}, keep.sum(), arrays, rng)

    if isinstance(node, Const):
        return np.full(count, node.value, dtype)
    if isinstance(node, Axis):
        return grid[node]
    if isinstance(node, Read):
        indices = tuple(map(value, node.args))
        assert all(((i >= 0) & (i < n)).all() for i, n in zip(indices, node.tensor.shape, strict=True))
        return np.broadcast_to(arrays[node.tensor][indices], count)
    if node.op == "where":
        picks, result = value(node.args[0]), np.empty(count, dtype)
        result[picks], result[~picks] = value(node.args[1], picks), value(node.args[2], ~picks)
        return result
    if node.op == "cast":
        return value(node.args[0]).astype(dtype)
    if is_op(node, "add", "sub") and node.dtype in ("float32", "float64") and rng.random() < 0.5:
        wide = [
            np.multiply(*map(value, arg.args), dtype=np.longdouble) if is_op(arg, "mul") else value(arg)
            for arg in node.args
        ]
        if any(side.dtype != dtype for side in wide):
            return FUNCTIONS[node.op](*wide).astype(dtype)
        return FUNCTIONS[node.op](*wide)
    args = list(map(value, node.args))
    if node.op in APPROXIMATE:
        result = FUNCTIONS[node.op](args[0].astype(np.float64)).astype(dtype)
        moved = result + np.spacing(result) * rng.integers(-3, 4, count).astype(dtype)
        return np.where(np.isfinite(moved), moved, result).astype(dtype)
    if node.op == "pow" and is_float(node.dtype):
        return np.power(*args, dtype=np.float64).astype(dtype)
    if node.op == "pow":
        return np.power(args[0], np.maximum(args[1], 0))
    return FUNCTIONS[node.op](*args).astype(dtype)
