"""How near `ms.build` comes to tuning: `python -m experiments.untuned [FIRST_SEED]`.

It draws one workload of every family, none of which the shipped weights have seen.
"""

from __future__ import annotations

import statistics
import sys

import ray_msched as ms
from ray_msched.corpus.drawn import FAMILIES, drawn
from ray_msched.runtime import Measurer, Problem

_TRIALS, _RACES = 128, 5


def share_of_tuned(dag: ms.ComputeDAG) -> float:
    kernels = ms.build(dag), ms.tune(dag, trials=_TRIALS, db=None).kernel()
    with Measurer() as measurer:
        races = [measurer.compare(Problem(dag), [each.artifact for each in kernels]) for _ in range(_RACES)]
    return statistics.median(tuned.seconds / untuned.seconds for untuned, tuned in races)


def main(seed: int) -> None:
    shares = []
    for family in FAMILIES:
        shares.append(share_of_tuned(dag := drawn(family, seed)))
        print(f"{shares[-1]:.2f}×  {dag.name}", flush=True)
    print(f"Geometric mean {statistics.geometric_mean(shares):.2f}×, lowest {min(shares):.2f}×")


if __name__ == "__main__":
    with ms.cluster.local_ray():
        main(int(*sys.argv[1:] or [1000]))
