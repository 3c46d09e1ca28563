"""`make demo`: tunes two kernels, then times each beside PyTorch and NumPy.

Every contestant gets its own process and the same inputs, is checked, and is timed in alternating rounds.
"""

from __future__ import annotations

import statistics
import sys
import tempfile
from pathlib import Path

import ray_msched as ms
from experiments.bench.plan import Plan
from experiments.bench.race import Entry, race
from ray_msched.tuning.progress import duration

TRIALS = 64
CASES = {
    "matmul 512x512x512": "matmul:m=512,n=512,k=512",
    "conv2d 56x56x64, bias, ReLU": "conv2d:h=56,w=56,ci=64,co=64,kernel=3,bias=true,activation=relu",
}


def main() -> None:
    rows = [("", "ray-msched", "PyTorch", "NumPy", "speed-up")]
    with tempfile.TemporaryDirectory() as folder:
        plan = Plan((), 1, TRIALS, None, 7, 0, sys.executable, Path(folder), "demo")
        print(f"Tuning for {plan.target}", flush=True)
        for label, spec in CASES.items():
            result = ms.tune(spec, trials=TRIALS, db=None, progress=True)
            result.kernel().save(f"{folder}/kernel")
            entries = {"ours": Entry("kernel", f"{folder}/kernel"), "PyTorch": Entry("torch", spec)}
            if spec.startswith("matmul"):
                entries["NumPy"] = Entry("numpy", spec)
            seconds = {name: statistics.median(times) for name, times in race(plan, spec, entries).items()}
            ours = seconds.pop("ours")
            peers = [duration(seconds[name]) if name in seconds else "-" for name in ("PyTorch", "NumPy")]
            rows.append((label, duration(ours), *peers, f"{min(seconds.values()) / ours:.2f}x"))
    print()
    for label, *cells in rows:
        print(f"{label:<28}" + "".join(f"{cell:>12}" for cell in cells))
    print("\nThe speed-up is over the faster peer.")


if __name__ == "__main__":
    main()
