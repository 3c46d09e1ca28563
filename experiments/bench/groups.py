"""The benchmark of real work: `python -m experiments.bench.groups [GROUP or CASE ...]`.

Each case is tuned from an empty database, and raced with its untuned kernel against every peer.
"""

from __future__ import annotations

import statistics
import sys
from pathlib import Path
from typing import Annotated

import typer

from experiments.bench.plan import Plan, slug, source_digest
from experiments.bench.race import Entry, race
from experiments.bench.stages import run_job
from experiments.real_peers import PEERS

GROUPS = {
    "pipelines": ("blur", "blur_u8", "unsharp", "unsharp_rgb_u8", "harris"),
    "other pipelines": ("blur_u8:border=reflect", "blur_u8:wide=int32", "dilate", "pyramid_down", "grey"),
    "memory": ("matvec", "embedding_bag", "transpose"),
    "quantised": ("matmul_int8", "matvec_int4", "matvec_int4:constant=False", "matvec_int4:tolerance=1e-4"),
    "attention": tuple(f"attention:mask={mask},tolerance=1e-4" for mask in ("causal", "none", "window")),
    "winograd": tuple(f"convolution:side={56 // n},channels={64 * n},tolerance=1e-4" for n in (1, 2, 4)),
    "algorithms": ("chain:tolerance=1e-4", "cumsum", "centroid_sums", "nearest_centre"),
    "scans": ("selective_scan",),
}

_FILE = Path(__file__).parents[1] / "real_work.py"


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Groups or cases; all by default.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Of tuning for each case; 0 for none.")] = 60,
    rounds: Annotated[int, typer.Option(min=1)] = 7,
    results: Annotated[Path, typer.Option()] = Path(__file__).parents[1] / "results",
    quick: Annotated[bool, typer.Option("--quick", help="Only the first case of each group.")] = False,
) -> None:
    plan = Plan((), 1, 0, seconds, rounds, 0, sys.executable, results.absolute(), source_digest())
    print(
        "| Case | Fastest peer | Peer, ms | Tuned, ms | Speed-up | Untuned |\n|---|---|---:|---:|---:|---:|"
    )
    for name in names or GROUPS:
        speedups = [run_case(plan, case) for case in GROUPS.get(name, [name])[: 1 if quick else None]]
        if len(speedups) > 1:
            tuned, untuned = map(statistics.geometric_mean, zip(*speedups, strict=True))
            print(f"| **{name}**, geometric mean | | | | **{tuned:.2f}×** | {untuned:.2f}× |")


def run_case(plan: Plan, case: str) -> tuple[float, float]:
    spec, folder = f"{_FILE}:{case}", plan.folder / slug(case)
    peers = {library: Entry("peer", f"{library}:{case}") for library in PEERS[case.partition(":")[0]]}
    places = dict.fromkeys(("untuned", "tuned"), folder / "untuned")
    run_job(plan, "build", places["untuned"], {"spec": spec})
    if plan.seconds:
        places["tuned"] = folder / f"seconds={plan.seconds}"
        run_job(
            plan, "tune", places["tuned"], {"spec": spec, "seed": 0, "trials": None, "seconds": plan.seconds}
        )
    ours = {
        name: Entry("kernel", str(place / "kernel"))
        for name, place in places.items()
        if plan.seconds or name == "untuned"
    }
    times = {name: statistics.median(each) for name, each in race(plan, spec, ours | peers).items()}
    peer, tuned = min(peers, key=times.__getitem__), times.get("tuned", times["untuned"])
    speedups = times[peer] / tuned, times[peer] / times["untuned"]
    print(
        f"| {case} | {peer} | {1e3 * times[peer]:.2f} | {1e3 * tuned:.2f} | {speedups[0]:.2f}× | "
        f"{speedups[1]:.2f}× |",
        flush=True,
    )
    return speedups


if __name__ == "__main__":
    typer.run(main)
