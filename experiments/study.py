"""Which strategy and cost model find a fast kernel soonest? A replay of the shipped recorded spaces.

python -m experiments.study [FOLDER [NAME]]    # gets NAME.db, NAME.png and NAME.html

NAME is study, or ablations for the parts of the default search.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
from pathlib import Path

import pandas as pd

from ray_msched import analysis

EARLY = 16  # trials


def main(folder: Path, name: str = "study") -> None:
    folder.mkdir(parents=True, exist_ok=True)
    db = folder / f"{name}.db"
    experiment = Path(__file__).with_name(f"{name}.toml")
    subprocess.run([sys.executable, "-m", "ray_msched", "run", experiment, "--db", db], check=True)
    frame = analysis.load(db)
    frame["workload"] = frame["workload"].map(
        lambda spec: "grouped" if "groups" in spec else spec.partition(":")[0]
    )

    needed = analysis.trials_to_reach(frame).pivot(index="arm", columns="workload", values="trials")
    curves = analysis.convergence(frame)
    early = curves[curves["trials"] == EARLY].groupby("arm")["share_of_optimum"].mean()
    tables = [
        needed.add_prefix("trials to 5%: "),
        needed.apply(statistics.geometric_mean, axis=1).rename("geometric mean"),
        early.rename(f"share of the optimum after {EARLY}"),
        analysis.rank_arms(frame).set_index("arm")[["slowdown", "mean_rank"]],
    ]
    print(pd.concat(tables, axis=1).sort_values("slowdown").round(3).to_string())
    print(f"\nAfter {EARLY} trials: {analysis.verdict(frame[frame['trial'] <= EARLY])}")
    analysis.plot_convergence(frame).savefig(folder / f"{name}.png", dpi=100)
    analysis.write_report(db, folder / f"{name}.html")


if __name__ == "__main__":
    main(Path(*sys.argv[1:2]), *sys.argv[2:])
