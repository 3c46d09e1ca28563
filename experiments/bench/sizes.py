"""The benchmark of varying sizes: `python -m experiments.bench.sizes [CASE ...]`.

Each range is tuned once, and raced at sizes that tuning never timed: against a kernel tuned for each of those
sizes alone, and against PyTorch.
"""

from __future__ import annotations

import statistics
import sys
import timeit
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import ray_msched as ms
from experiments.bench.plan import Plan, slug, source_digest
from experiments.bench.race import Entry, race
from experiments.bench.stages import run_job
from ray_msched.ir.bands import bands_of, timed_points

# The spec, the range, and the sizes to race at.
CASES: dict[str, tuple[str, str, list[tuple[int, ...]]]] = {
    "dense": (
        "dense:m={},n=3072,k=768,constant=true",
        "1..512",
        [(n,) for n in (2, 5, 13, 31, 67, 128, 251, 509)],
    ),
    "product": (
        "batch_matmul:batch=8,m={},n={},k={}",
        "16..256",
        [
            (17, 19, 23), (37, 53, 61), (64, 64, 64), (131, 67, 29),
            (23, 199, 101), (128, 128, 128), (197, 31, 211), (251, 241, 239),
        ],
    ),
    "softmax": ("softmax:m=256,n={}", "1..4096", [(n,) for n in (5, 13, 31, 100, 257, 1000, 2048, 4093)]),
    "attention": (
        "attention:seq={},causal=true,heads=4,tolerance=1e-4",
        "16..2048",
        [(n,) for n in (17, 37, 61, 128, 307, 509, 1024, 2039)],
    ),
    "convolution": (
        "conv2d:h={},w={},ci=32,co=32,constant=true",
        "16..256",
        [(n, n) for n in (17, 28, 37, 56, 67, 127, 224, 251)],
    ),
}  # fmt: skip
_TIMES_AS_LONG = 2.5  # the range's budget, over one fixed shape's


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Cases; all by default.")] = None,
    seconds: Annotated[float, typer.Option(min=1, help="Of tuning for each fixed shape.")] = 15,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
    results: Annotated[Path, typer.Option()] = Path(__file__).parents[1] / "results",
) -> None:
    if unknown := set(names or ()) - set(CASES):
        raise typer.BadParameter(f"There is no case {min(unknown)}. Choose among {', '.join(CASES)}.")
    plan = Plan((), 1, 0, seconds, rounds, 0, sys.executable, results.absolute(), source_digest())
    print("| Case | Against exact kernels | Lowest | Against PyTorch | Lowest | Tuning time |")
    print("|---|---:|---:|---:|---:|---:|")
    ratios = [pair for name in names or CASES for pair in run_case(plan, name)]
    print(f"| **all** | {_cells(ratios)} | |\n\nA call costs {call_overhead():.2f}× a fixed-shape kernel's.")


def _tuned(plan: Plan, spec: str, seconds: float) -> tuple[Entry, float]:
    folder = plan.folder / slug(spec) / f"seconds={seconds}"
    outcome = run_job(plan, "tune", folder, {"spec": spec, "seed": 0, "trials": None, "seconds": seconds})
    return Entry("kernel", str(folder / "kernel")), outcome["wall_seconds"]


def run_case(plan: Plan, name: str) -> list[tuple[float, float]]:
    """At each size, the speed-ups over the exact kernel and over PyTorch."""
    template, span, points = CASES[name]
    dag = ms.workload(spec := template.format(*[span] * len(points[0])))
    timed = {tuple(point.values()) for band in bands_of(dag) for point in timed_points(band)}
    assert not timed & set(points), f"tuning times {timed & set(points)}"
    (sized, wall), ratios, walls = _tuned(plan, spec, _TIMES_AS_LONG * plan.seconds), [], []
    for point in points:
        exact, seconds = _tuned(plan, fixed := template.format(*point), plan.seconds)
        rounds = race(plan, fixed, {"sized": sized, "exact": exact, "torch": Entry("torch", fixed)})
        times = {who: statistics.median(each) for who, each in rounds.items()}
        ratios.append((times["exact"] / times["sized"], times["torch"] / times["sized"]))
        walls.append(seconds)
        print(f"{fixed}: {ratios[-1][0]:.2f}× exact, {ratios[-1][1]:.2f}× PyTorch", file=sys.stderr)
    print(f"| `{spec}` | {_cells(ratios)} | {wall / statistics.median(walls):.1f}× |", flush=True)
    return ratios


def _cells(ratios: list[tuple[float, float]]) -> str:
    columns = zip(*ratios, strict=True)
    return " | ".join(f"{statistics.geometric_mean(each):.2f}× | {min(each):.2f}×" for each in columns)


def call_overhead() -> float:
    """Of a kernel that doubles four elements, in alternating rounds."""

    def timer(extent: int | ms.Size) -> timeit.Timer:
        x = ms.placeholder((extent,))
        kernel = ms.build(ms.ComputeDAG([x], [ms.compute((extent,), lambda i: x[i] * 2)]))
        given = {"kernel": kernel, "x": np.ones(4, np.float32), "y": np.ones(4, np.float32)}
        return timeit.Timer("kernel(x, out=y)", globals=given)

    sized, fixed = timer(ms.size("n", 1, 512)), timer(4)
    return statistics.median(sized.timeit(2000) / fixed.timeit(2000) for _ in range(21))


if __name__ == "__main__":
    typer.run(main)
