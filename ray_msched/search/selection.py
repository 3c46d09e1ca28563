"""Choosing a batch that is both promising and varied."""

from __future__ import annotations

import random
from collections.abc import Sequence

import numpy as np

from ray_msched.search.candidate import Candidate

RANDOM_SHARE = 0.06


def choose_batch(
    ranked: Sequence[Candidate],
    size: int,
    spread: float,
    rng: random.Random,
    random_share: float = RANDOM_SHARE,
) -> list[int]:
    """Positions in `ranked`, which is best first.

    Each pick is the best candidate that is not close to an earlier pick. Close means nearer, in
    standardised features, than a threshold that rises along the batch, from "identical" to the
    `spread` quantile of all distances. So a batch starts greedy and ends exploring.
    """
    if len(ranked) <= size:
        return list(range(len(ranked)))
    distances = _distances(ranked)
    typical = np.sort(distances[np.triu_indices(len(ranked), 1)])
    sampled = [place for place, candidate in enumerate(ranked) if candidate.origin == "random"]
    chosen = [0]
    while len(chosen) < size:
        nearest = distances[chosen].min(axis=0)
        nearest[chosen] = -1
        unused = [place for place in sampled if place not in chosen]
        if unused and rng.random() < random_share:
            chosen.append(rng.choice(unused))
            continue
        threshold = typical[int(spread * (len(chosen) / size) ** 2 * len(typical))]
        apart = np.flatnonzero(nearest > threshold)
        chosen.append(int(apart[0] if len(apart) else nearest.argmax()))
    return chosen


def _distances(candidates: Sequence[Candidate]) -> np.ndarray:
    points = np.array([np.sum(each.features, axis=0) for each in candidates], dtype=np.float64)  # type: ignore[arg-type]
    points = np.nan_to_num(points, posinf=0, neginf=0)
    points = (points - points.mean(axis=0)) / (points.std(axis=0) + 1e-6)
    products = np.einsum("ik,jk->ij", points, points)  # not `@`: BLAS threads would spin through a timing
    squares = products.diagonal()
    return np.maximum(squares[:, None] + squares - 2 * products, 0).round(6)
