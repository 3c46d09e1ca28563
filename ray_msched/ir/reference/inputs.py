"""Seeded inputs on which a wrong kernel shows."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod

import numpy as np

from ray_msched.errors import Error
from ray_msched.ir.dag import ComputeDAG
from ray_msched.ir.dtypes import is_float, is_signed, numpy_dtype
from ray_msched.ir.expr import Read, Reduce, post_order
from ray_msched.ir.reference.expected import Expected, expect
from ray_msched.ir.reference.reductions import LONGEST_CHAIN
from ray_msched.ir.tensor import Tensor


@dataclass(frozen=True)
class Draw:
    """Magnitudes are uniform in `floats` or `integers`, by the input's type; `whole` rounds floats too."""

    floats: tuple[float, float]
    integers: tuple[int, int]
    negative_share: float = 0.0
    true_share: float = 0.5
    whole: bool = False
    positive_vectors: bool = False
    decades: float = 0.0
    """Each slice along a float input's last axis is scaled by up to so many powers of ten, either way."""


# Each is tried in turn until the reference says something. The later ones suit variances and logarithms,
# long chains that overflow, reductions that saturate, and rounding that sends small numbers to zero.
RANDOM = (
    Draw((0, 1), (0, 100), negative_share=0.5),
    Draw((0.1, 1), (1, 100), negative_share=0.5, positive_vectors=True),
    Draw((0.1, 1), (1, 7), true_share=0.02),
    Draw((0.001, 0.05), (0, 1), true_share=0.98),
    Draw((1, 100), (0, 30_000), negative_share=0.5),
    Draw((1, 100), (1, 30_000)),
)
# No zeros, so that every term of a sum counts.
SMALL_INTEGERS = (
    Draw((1, 2), (1, 2), negative_share=0.5, whole=True),
    Draw((1, 2), (1, 2), whole=True),
)
# The rounding errors of random terms cancel. Those of equal terms add up, and so show a sum's drift.
EQUAL = (Draw((0.7, 0.7), (1, 1)),)
# Where an algorithm that cancels large terms loses its accuracy: far from zero, and of unlike sizes.
BADLY_SCALED = ((Draw((100, 101), (100, 101)),), (Draw((0, 1), (0, 100), negative_share=0.5, decades=2),))


@dataclass(frozen=True)
class Case:
    name: str
    inputs: list[np.ndarray]
    expected: list[Expected]


def draw_case(dag: ComputeDAG, name: str, draws: Sequence[Draw], seed: int) -> Case:
    """The first draw whose reference is mostly finite and not constant, or else the nearest to that."""
    rng = np.random.default_rng(seed % 2**64)
    limits = index_limits(dag)
    best: tuple[float, Case] | None = None
    failure = None
    for draw in draws:
        # An index may be offset or scaled before its use, so a refused range is narrowed.
        for shrink in (1, 2, 8, 64, 2**62) if limits else (1,):
            inputs = [
                _indices(tensor, limits[tensor] // shrink, rng)
                if tensor in limits
                else _values(tensor, draw, rng)
                for tensor in dag.inputs
            ]
            try:
                case = Case(name, inputs, expect(dag, inputs))
            except Error as error:
                failure = error
                continue
            score = min(map(_informativeness, case.expected))
            if score > 0.5 or not dag.inputs:
                return case
            if best is None or score > best[0]:
                best = score, case
            break
    if best is None:
        raise Error(f"No random inputs suit {dag.name}: {failure} Pass valid arrays as inputs=.")
    return best[1]


def badly_scaled_cases(dag: ComputeDAG, seed: int) -> list[Case]:
    """Only those on which the computation stays finite, since a tolerance promises nothing elsewhere."""
    cases = []
    for draws in BADLY_SCALED:
        with suppress(Error):
            cases.append(draw_case(dag, "badly scaled inputs", draws, seed))
    return [
        case
        for case in cases
        if all(np.isfinite(each.tolerance + each.value).all() for each in case.expected)
    ]


def has_long_sum(dag: ComputeDAG) -> bool:
    """Whether adding its terms one after another could drift beyond the tolerance."""
    sums = (each.body for each in dag.stages if isinstance(each.body, Reduce) and each.dtype == "float32")
    return any(each.op == "sum" and prod(a.extent for a in each.axes) > 4 * LONGEST_CHAIN for each in sums)


def index_limits(dag: ComputeDAG) -> dict[Tensor, int]:
    """For each tensor whose values end up in an index, the shortest axis that they index."""
    limits: dict[Tensor, int] = {}
    for stage in reversed(dag.stages):
        assert stage.body is not None
        limit_of = {id(stage.body): limits[stage]} if stage in limits else {}
        for node in reversed(post_order(stage.body)):
            limit = limit_of.get(id(node))
            passed: Sequence[int | None] = [limit] * len(node.args)
            if isinstance(node, Read):
                passed = node.tensor.shape
                if limit is not None:
                    limits[node.tensor] = min(limit, limits.get(node.tensor, limit))
            for child, extent in zip(node.args, passed, strict=True):
                # Values that are only compared, as in an argmax, need no range.
                if extent is not None and child.dtype != "bool":
                    limit_of[id(child)] = min(extent, limit_of.get(id(child), extent))
    return limits


def _indices(tensor: Tensor, limit: int, rng: np.random.Generator) -> np.ndarray:
    dtype = numpy_dtype(tensor.dtype)
    if is_float(tensor.dtype):
        return np.asarray(rng.uniform(0, max(limit - 1, 0.99 * (limit > 0)), tensor.shape)).astype(dtype)
    return np.asarray(rng.integers(0, max(1, min(limit, np.iinfo(dtype).max)), tensor.shape, dtype))


def _values(tensor: Tensor, draw: Draw, rng: np.random.Generator) -> np.ndarray:
    dtype, size = numpy_dtype(tensor.dtype), int(np.prod(tensor.shape))
    if tensor.dtype == "bool":
        return (rng.random(size, np.float32) < draw.true_share).reshape(tensor.shape)
    if not is_float(tensor.dtype):
        low, high = draw.integers
        values = rng.integers(low, min(high, np.iinfo(dtype).max), size, dtype, endpoint=True)
    else:
        values = rng.random(size, np.float64 if tensor.dtype == "float64" else np.float32)
        values = values * (draw.floats[1] - draw.floats[0]) + draw.floats[0]
        values = values.round() if draw.whole else values
        if draw.decades and size and tensor.ndim:
            values *= np.resize(10 ** rng.uniform(-draw.decades, draw.decades, tensor.shape[-1]), size)
    has_sign = is_float(tensor.dtype) or is_signed(tensor.dtype)
    if has_sign and draw.negative_share and not (draw.positive_vectors and len(tensor.shape) <= 1):
        values *= 1 - 2 * (rng.random(size, np.float32) < draw.negative_share).astype(np.int8)
    return values.astype(dtype, copy=False).reshape(tensor.shape)


def _informativeness(expected: Expected) -> float:
    """The share of the elements that hold a kernel to a number; little if they are all one number."""
    value = np.asarray(expected.value)
    if value.size == 0:
        return 1.0
    usable = np.isfinite(value) & np.isfinite(expected.tolerance)
    share = float(np.mean(usable))
    first = value.flat[int(np.argmax(usable))]
    is_constant = first == 0 if value.size == 1 else not np.any(usable & (value != first))
    # Half of a logarithm's results on signed inputs are finite, which is not enough.
    return share**4 * (0.1 if is_constant else 1.0)
