"""`ray-msched submit`, and `ray-msched head`, which is what then runs on the cluster."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import tempfile
import time
import zipfile
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from ray_msched.cli.experiment import File, Wait, run_and_report
from ray_msched.errors import Error

Detach = Annotated[
    bool, typer.Option("--detach", help="Return once the nodes are checked, and let it run on.")
]
Results = Annotated[Path, typer.Option(help="On the head: gets a folder for each experiment.")]

_RESULTS = Path("~/ray-msched")


def submit(
    cluster: Annotated[
        Path, typer.Argument(metavar="CLUSTER", help="The YAML file that `ray up` was given.")
    ],
    experiment: File,
    detach: Detach = False,
    results: Results = _RESULTS,
    wait_for_nodes: Wait = None,
) -> None:
    """Send an experiment, its tables and your modules to a cluster with `ray submit`, and run it."""
    from ray_msched.cluster.local import NO_OUTWARD_TRAFFIC
    from ray_msched.experiment.bundle import write_bundle

    if not cluster.is_file():
        raise Error(f"There is no cluster file {cluster}.\nFix: name the one that `ray up` was given.")
    arguments = [f"--results={results}", *["--detach"] * detach, *_waiting(wait_for_nodes)]
    with tempfile.TemporaryDirectory(prefix="ray-msched-") as folder:
        bundle = Path(folder, f"{Path(folder).name}.pyz")
        name = write_bundle(experiment, bundle)
        entry = metadata.distribution("ray").entry_points["ray"]  # this Python's, whatever is on the PATH
        ray = [sys.executable, "-c", f"from {entry.module} import {entry.attr} as main; main()"]
        command = [*ray, "submit", str(cluster.absolute()), str(bundle)]
        # Ray joins the arguments into a line for a shell, without quoting them.
        command += ["--", *map(shlex.quote, arguments)]
        status = subprocess.call(command, env=os.environ | NO_OUTWARD_TRAFFIC)
    if status:
        raise typer.Exit(status)
    fetch = ["ray", "rsync-down", str(cluster), f"{results / name}/", f"results/{name}/"]
    print(f"To fetch the results: mkdir -p results && {shlex.join(fetch)}")


def head(
    experiment: File,
    detach: Detach = False,
    results: Results = _RESULTS,
    address: Annotated[str, typer.Option(help="HOST:PORT, or auto.")] = "auto",
    wait_for_nodes: Wait = None,
) -> None:
    """On a cluster's head: run an experiment, and keep its results in a folder that outlives the job."""
    from ray_msched.experiment.bundle import unpack_bundle
    from ray_msched.experiment.plan import read_plan

    results, experiment = results.expanduser(), experiment.expanduser()
    if not experiment.exists():
        raise Error(
            f"The head has no {experiment}: `ray submit` copies only the script.\n"
            "Fix: send everything with `ray-msched submit CLUSTER.yaml EXPERIMENT.toml`."
        )
    try:
        if zipfile.is_zipfile(experiment):
            bundle, experiment = experiment, unpack_bundle(experiment, results)
            bundle.unlink()
        plan = read_plan(experiment)
        folder = results / plan.name
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"Cannot write to {results}: {error.strerror}.\nFix: give --results a folder.") from None
    if detach:
        arguments = [str(plan.path), f"--db={folder / 'tuning.db'}", f"--address={address}"]
        _detach([*arguments, *_waiting(wait_for_nodes)], folder / "log.txt")
    else:
        run_and_report(plan, folder / "tuning.db", address, wait_for_nodes)


def _detach(arguments: list[str], log: Path) -> None:
    """Start `run` in a session of its own, and repeat its log until it is under way or has failed."""
    from ray_msched.experiment.running import UNDER_WAY

    with log.open("a") as output, log.open(errors="replace") as written:
        written.seek(0, os.SEEK_END)
        command = [sys.executable, "-u", "-m", "ray_msched", "run", *arguments]
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
        seen = "\n"
        while f"\n{UNDER_WAY}" not in seen:
            time.sleep(0.1)
            status, text = child.poll(), written.read()
            print(text, end="", flush=True)
            seen += text
            if status is not None:
                raise typer.Exit(status)
    print(f"It runs on as process {child.pid}, and writes to {log}.")


def _waiting(seconds: float | None) -> list[str]:
    return [] if seconds is None else [f"--wait-for-nodes={seconds}"]
