"""Extents as real workloads have them."""

from __future__ import annotations

import math
from random import Random


def extent(rng: Random, least: int, most: int) -> int:
    """Of any magnitude alike, and usually a round number."""
    value = math.exp(rng.uniform(math.log(least), math.log(most)))
    unit = 1 if rng.random() < 0.2 else 2 ** max(int(math.log2(value)) - rng.choice([1, 2]), 0)
    return max(round(value / unit) * unit, least)
