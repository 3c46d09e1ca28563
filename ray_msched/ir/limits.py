"""How large a computation may be. Each limit is far above what real models need."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from ray_msched.errors import Error
from ray_msched.ir.dtypes import itemsize
from ray_msched.ir.sizes import Extent, capacity_of

MAX_STAGES = 10_000
MAX_DEPTH = 2_000
MAX_RANK = 16
MAX_BYTES = 2**40


def check_size(name: str, shape: Sequence[Extent], dtype: str) -> None:
    if len(shape) > MAX_RANK:
        raise Error(f"{name} has {len(shape)} axes, and the limit is {MAX_RANK}. Merge adjacent axes.")
    if prod(capacity_of(extent) or 1 for extent in shape) * itemsize(dtype) > MAX_BYTES:
        raise Error(
            f"{name}, {dtype} of shape {shape}, is over the limit of {MAX_BYTES >> 40} TiB for one tensor. "
            "Compute it in smaller pieces."
        )


def check_stage_count(count: int) -> None:
    if count > MAX_STAGES:
        raise Error(
            f"the computation has more than {MAX_STAGES:,} stages, which is the limit. "
            "Divide it into several ComputeDAGs."
        )


def check_depth(name: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise Error(
            f"{name} is an expression nested {depth:,} deep, and the limit is {MAX_DEPTH:,}. "
            "Write long sums with ms.sum, or compute a part as a tensor of its own."
        )
