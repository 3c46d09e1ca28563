"""One case from tuning to race. Every stage leaves a file, and one that has its file is not run again."""

from __future__ import annotations

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from experiments.bench.plan import PARTS_OF_TVMS_TIME, REPOSITORY, Plan, slug
from experiments.bench.race import Entry, race
from experiments.bench.roofline import write_probes
from experiments.bench.tvm_cases import named_operator, tvm_definition
from experiments.spellings import SAME_AS
from ray_msched.errors import Error
from ray_msched.operators import workload

_LEAST_BUDGET_SECONDS = 10.0


@dataclass(frozen=True)
class CaseResult:
    seconds: dict[str, list[float]]
    """For each contestant, the median over the rounds of each of its seeds."""
    tunings: dict[str, list[dict[str, Any]]]
    """For each contestant, what its jobs reported, seed by seed."""
    roof_seconds: float
    flops: float

    def median(self, contestant: str) -> float | None:
        return statistics.median(self.seconds[contestant]) if contestant in self.seconds else None


def call_overhead(plan: Plan) -> dict[str, float]:
    return run_job(plan, "call_overhead", plan.folder / "call-overhead", {})


def run_case(plan: Plan, spec: str, *, retime: bool) -> CaseResult:
    folder, dag = plan.folder / slug(spec), workload(spec)
    folder.mkdir(parents=True, exist_ok=True)
    entries, tunings = _prepare(plan, spec, folder)
    # A schedule may skip terms that are zero, or be a cheaper algorithm.
    arithmetic = min((each["arithmetic"] for each in tunings.get("tuned", [])), default=dag.flop_count)
    factors = write_probes(dag, arithmetic, plan.target, folder)
    flat = {f"{name}-{seed}": entry for name, seeds in entries.items() for seed, entry in enumerate(seeds)}
    flat |= {probe: Entry("roof", str(folder / probe)) for probe in factors}

    # Times compare only within one race, so any change of its field races everyone again.
    field = {
        "entries": {name: list(entry) for name, entry in flat.items()},
        "rounds": plan.rounds,
        "tunings": tunings,
    }
    path = folder / "race.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    if retime or stored.get("field") != field:
        print(f"{spec}: racing", file=sys.stderr)
        stored = {"field": field, "times": race(plan, spec, flat)}
        path.with_suffix(".partial").write_text(json.dumps(stored))
        path.with_suffix(".partial").replace(path)
    times = stored["times"]
    seconds = {
        name: [statistics.median(times[f"{name}-{seed}"]) for seed in range(len(seeds))]
        for name, seeds in entries.items()
    }
    roof_seconds = max(min(times[probe]) * factor for probe, factor in factors.items())
    return CaseResult(seconds, tunings, roof_seconds, arithmetic)


def _prepare(plan: Plan, spec: str, folder: Path) -> tuple[dict[str, list[Entry]], dict[str, list[Any]]]:
    entries: dict[str, list[Entry]] = {}
    tunings: dict[str, list[Any]] = {}
    named = SAME_AS.get(spec.removeprefix("experiments/spellings.py:"), spec)
    operator, _ = named_operator(named)
    budgets: dict[str, tuple[int | None, float | None]] = {"tuned": (plan.trials, plan.seconds)}
    if "tvm" in plan.contestants and (definition := tvm_definition(spec)):
        # Kept for the machine and not for the run: TVM does not change with our source.
        where = plan.machine / "tvm" / f"{slug(spec)}-{plan.tvm_trials}"
        task = definition | {"threads": plan.target.threads}
        tunings["tvm"] = [
            run_job(plan, "tune_tvm", where, task | {"trials": plan.tvm_trials}, plan.tvm_python)
        ]
        for name, first in (("tvm", plan.tvm_trials), ("equal", plan.trials)):
            if name in plan.contestants:
                best, records = where / f"best-of-{first}", {"work": str(where / "work"), "first": first}
                run_job(plan, "build_tvm", best, task | records, plan.tvm_python)
                entries[name] = [Entry("tvm", str(best / "kernel.so"))]
        wall_seconds = tunings["tvm"][0]["wall_seconds"]
        for name, parts in PARTS_OF_TVMS_TIME.items():
            budgets[name] = None, round(max(_LEAST_BUDGET_SECONDS, wall_seconds / parts), 1)
    budgets = {name: budget for name, budget in budgets.items() if name in plan.contestants}
    if plan.earlier:
        budgets["earlier"] = plan.trials, plan.seconds
    for name, (trials, seconds) in budgets.items():
        checkout = plan.earlier if plan.earlier and name == "earlier" else REPOSITORY
        prefix = "" if checkout == REPOSITORY else f"{slug(checkout.name)}-"
        for seed in range(plan.seeds):
            where = folder / f"{prefix}trials={trials}-seconds={seconds}-seed={seed}"
            settings = {"spec": spec, "seed": seed, "trials": trials, "seconds": seconds}
            tunings.setdefault(name, []).append(run_job(plan, "tune", where, settings, checkout=checkout))
            entries.setdefault(name, []).append(Entry("kernel", str(where / "kernel")))
    if "untuned" in plan.contestants:
        run_job(plan, "build", folder / "untuned", {"spec": spec})
        entries["untuned"] = [Entry("kernel", str(folder / "untuned" / "kernel"))]
    if "torch" in plan.contestants and operator:
        entries["torch"] = [Entry("torch", named)]
    if "numpy" in plan.contestants and operator == "matmul":
        entries["numpy"] = [Entry("numpy", spec)]
    return entries, tunings


def run_job(
    plan: Plan,
    job: str,
    folder: Path,
    settings: dict[str, Any],
    python: str = sys.executable,
    checkout: Path = REPOSITORY,
) -> Any:
    """Runs in a fresh process, from an empty folder and an empty compile cache."""
    if not (folder / "result.json").exists():
        print(f"{job}: {folder.parent.name}/{folder.name}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        if ".py:" in settings.get("spec", ""):
            settings = settings | {"spec": str(Path.cwd() / settings["spec"])}  # the job runs elsewhere
        with tempfile.TemporaryDirectory() as cache, open(folder / "log.txt", "w") as log:
            command = [python, "-m", "experiments.bench.jobs", job, str(folder), json.dumps(settings)]
            environment = plan.environment(checkout) | {"RAY_MSCHED_CACHE": cache}
            try:
                subprocess.run(command, cwd=checkout, env=environment, stdout=log, stderr=log, check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                last = (folder / "log.txt").read_text().strip().rpartition("\n")[2] or error
                hint = " TVM needs the [bench] extra, or --tvm-python." if job.endswith("tvm") else ""
                raise Error(f"{job} failed: {last}\nThe log is {log.name}.{hint}") from None
    return json.loads((folder / "result.json").read_text())
