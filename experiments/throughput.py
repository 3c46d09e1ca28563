"""Candidates a second on one core: `python -m experiments.throughput [SPEC ...]`.

A candidate counts if it is valid and has not been seen before. The time covers all attempts.
"""

from __future__ import annotations

import sys
import time
from statistics import median

import ray_msched as ms
from ray_msched.schedule import Schedule
from ray_msched.space import MeasureCandidate, PerStoreFeature, TuneContext

WORKLOADS = ("matmul:m=512,n=512,k=512", "matmul:m=509,n=521,k=523", "conv2d", "C2D")
POPULATION = 256
CANDIDATES = 2000


def rates(spec: str, seed: int) -> tuple[float, float]:
    """Plain replays a second, and distinct candidates mutated, replayed, postprocessed and featurised."""
    context, extractor = TuneContext(ms.workload(spec), seed=seed), PerStoreFeature()
    population = [sch.trace for _ in range(POPULATION) if (sch := context.sample())]

    start = time.process_time()
    for trace in population:
        trace.apply_to_schedule(Schedule(context.dag))
    replays = len(population) / (time.process_time() - start)

    seen: set[int] = set()
    start = time.process_time()
    while len(seen) < CANDIDATES:
        parent = context.rng.randrange(len(population))
        if mutated := context.mutate(population[parent]):
            sch = mutated[0]
            population[parent] = sch.trace
            if (fingerprint := sch.fingerprint()) not in seen:
                seen.add(fingerprint)
                extractor.extract_from(context, [MeasureCandidate.of(sch)])
    return replays, len(seen) / (time.process_time() - start)


def main() -> None:
    print("| Workload | Replays a second | Distinct candidates a second |\n|---|---|---|")
    for spec in sys.argv[1:] or WORKLOADS:
        replays, candidates = zip(*(rates(spec, seed) for seed in range(3)), strict=True)
        print(f"| {spec} | {median(replays):,.0f} | {median(candidates):,.0f} |")


if __name__ == "__main__":
    main()
