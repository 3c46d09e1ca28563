"""Element types, named by strings, and NumPy 2's rules for combining them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache, reduce
from typing import Any

import numpy as np

from ray_msched.errors import Error

Scalar = bool | int | float

SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
HALF_FLOATS = ("float16", "bfloat16")
FLOATS = (*HALF_FLOATS, "float32", "float64")
DTYPES = ("bool", *SIGNED, *UNSIGNED, *FLOATS)


@cache
def numpy_dtype(name: str) -> np.dtype:
    return np.dtype(_ml_dtypes().bfloat16 if name == "bfloat16" else name)


def float_info(name: str) -> np.finfo:
    return _ml_dtypes().finfo(numpy_dtype(name)) if name == "bfloat16" else np.finfo(name)


def _ml_dtypes() -> Any:
    """Imported on first use: that takes a second, which every worker and measuring process would pay."""
    import ml_dtypes

    return ml_dtypes


def itemsize(name: str) -> int:
    return numpy_dtype(name).itemsize


def is_float(name: str) -> bool:
    return name in FLOATS


def is_integer(name: str) -> bool:
    """Signed or unsigned; bool is neither."""
    return name in SIGNED or name in UNSIGNED


def is_signed(name: str) -> bool:
    """Whether it is a signed integer type."""
    return name in SIGNED


def dtype_name(dtype: Any) -> str:
    """The name of a type given as a string, or as a NumPy, Python or torch type."""
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES and isinstance(dtype, type | np.dtype):
        name = np.dtype(dtype).name
    if name not in DTYPES:
        raise Error(f"{dtype!r} is not a supported dtype. Use one of: {', '.join(DTYPES)}.")
    return name


@cache
def integer_range(name: str) -> tuple[int, int]:
    """The least and the greatest value of an integer type or of bool."""
    return (0, 1) if name == "bool" else (int(np.iinfo(name).min), int(np.iinfo(name).max))


def fits(value: int, name: str) -> bool:
    low, high = integer_range(name)
    return low <= value <= high


def round_scalar(value: Scalar, name: str) -> Scalar:
    """A Python scalar as the type holds it. As in NumPy, an integer that does not fit is refused."""
    if name == "bool":
        return bool(value)
    try:
        if is_integer(name):
            return int(numpy_dtype(name).type(value))
        with np.errstate(over="ignore"):
            return float(numpy_dtype(name).type(float(value)))
    except OverflowError:
        raise Error(
            f"the number {value} does not fit in {name}. Widen the other operand with .astype()."
        ) from None


@cache
def promote(left: str, right: str) -> str:
    """The type in which two arrays combine."""
    if "bfloat16" not in (left, right):
        return np.promote_types(left, right).name
    other = right if left == "bfloat16" else left
    return "bfloat16" if other == "bfloat16" or itemsize(other) == 1 else promote("float32", other)


def result_type(dtypes: Iterable[str], scalars: Iterable[Scalar]) -> str:
    """The type in which arrays and Python scalars combine: a scalar counts only by its kind."""
    common = reduce(promote, dtypes, "bool")
    kinds = {type(scalar) for scalar in scalars}
    if float in kinds and not is_float(common):
        return "float64"
    return "int64" if int in kinds and common == "bool" else common
