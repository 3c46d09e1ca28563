"""What the shipped weights are worth: `python -m experiments.warm_start [WORKLOAD ...]`.

The default search, with a third of the trials, meets random samples of the same space.
"""

from __future__ import annotations

import functools
import statistics
import sys
from typing import Any

import ray_msched as ms
from experiments.bench.contestant import one_round
from ray_msched.corpus.workloads import HELD_OUT
from ray_msched.runtime import Kernel, Problem
from ray_msched.runtime.call.memory import aligned_copy

ARMS: dict[str, dict[str, Any]] = {
    "pretrained": {"trials": 32},
    "replay-trace": {"trials": 96, "strategy": "replay-trace", "pretrained": False},
}
_SEEDS, _ROUNDS = 3, 5


def race(dag: ms.ComputeDAG, kernels: dict[tuple[str, int], Kernel]) -> dict[str, float]:
    """For each arm, the median over its seeds of the median over alternating rounds."""
    arrays = [aligned_copy(array) for array in Problem(dag, seed=12345).cases[0].inputs]
    constants = {i: arrays[i] for i, tensor in enumerate(dag.inputs) if tensor.constant}
    calls = {}
    for key, kernel in kernels.items():
        bound = kernel.with_constants(constants)
        inputs = [arrays[i] for i in bound.positions]
        calls[key] = functools.partial(bound, *inputs, out=bound(*inputs))
    rounds = [{key: one_round(call) for key, call in calls.items()} for _ in range(_ROUNDS)]
    seconds = {key: statistics.median(each[key] for each in rounds) for key in calls}
    return {arm: statistics.median(seconds[arm, seed] for seed in range(_SEEDS)) for arm in ARMS}


def main(specs: list[str]) -> None:
    speed_ups = []
    for spec in specs:
        dag = ms.workload(spec)
        kernels = {
            (arm, seed): ms.tune(dag, seed=seed, db=None, transfer=False, **options).kernel()
            for seed in range(_SEEDS)
            for arm, options in ARMS.items()
        }
        warm, sampled = race(dag, kernels).values()
        speed_ups.append(sampled / warm)
        print(f"{spec}: {1e6 * warm:.1f} µs against {1e6 * sampled:.1f}, {sampled / warm:.2f}×", flush=True)
    print(f"Geometric mean: {statistics.geometric_mean(speed_ups):.2f}×")


if __name__ == "__main__":
    with ms.cluster.local_ray():
        main(sys.argv[1:] or list(HELD_OUT))
