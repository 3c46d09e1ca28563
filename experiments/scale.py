"""A SIMULATION of scale: real Ray, search, code generation and database, with no compiler and no timing.

python -m experiments.scale nodes     # trials a second on 1, 2, 4 and 8 nodes of this machine
python -m experiments.scale driver    # the driver's cost and memory over 2,000 trials
"""

from __future__ import annotations

import argparse
import math
import tempfile
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch  # noqa: F401 (imported now, so that no measured span includes it)

import ray_msched as ms
from cost_models import MlpModel
from ray_msched.cluster import LocalCluster, local_cluster
from ray_msched.codegen import Program
from ray_msched.database import Record
from ray_msched.runtime import Artifact, Measurement, device_lock
from ray_msched.search import RunInput, TaskStatus
from ray_msched.search.learner import TRAINING_SHARE

WORKLOAD = "matmul:m=512,n=512,k=512"
TRIAL_SECONDS = 0.5


@dataclass
class StandIn:
    """A builder and a runner that each sleep for half of a trial, holding the node's lock as real ones do."""

    seconds: float

    def build(self, program: Program) -> Artifact:
        with device_lock().shared():
            time.sleep(self.seconds / 2)
        return Artifact(program, bytes(20_000), b"", openmp=False)

    def run(self, job: RunInput) -> Measurement:
        with device_lock().exclusive():
            time.sleep(self.seconds / 2)
        return Measurement("ok", 1e-3 * (1 + zlib.crc32(job.artifact.program.source.encode()) / 2**32))


class ClockedMlp(MlpModel):
    training = 0.0

    def update(self, *lessons: object) -> None:
        began = time.process_time()
        super().update(*lessons)
        self.training += time.process_time() - began


@dataclass(frozen=True)
class Reading:
    wall: float
    cpu: float
    """Of all the driver's threads, Ray's included."""
    training: float
    megabytes: float


class Meter:
    """A callback that takes a reading at each trial, and stops the search after `trials`."""

    def __init__(self, trials: int) -> None:
        self.trials, self.model, self.readings = trials, ClockedMlp(), []
        self._process = psutil.Process()

    def apply(self, task: TaskStatus, record: Record) -> None:
        megabytes = self._process.memory_info().rss / 1e6 if task.trials % 100 == 0 else math.nan
        self.readings.append(Reading(time.monotonic(), time.process_time(), self.model.training, megabytes))
        if task.trials == self.trials:
            task.stop("measured")

    def per_trial(self, field: str, first: int, last: int) -> float:
        return (getattr(self.readings[last - 1], field) - getattr(self.readings[first - 1], field)) / (
            last - first
        )


def simulate(trials: int, seconds: float, folder: str) -> Meter:
    meter, parts = Meter(trials), {"builder": StandIn(seconds), "runner": StandIn(seconds)}
    # The budget of a long run, for that sets the size of the populations.
    options = {"trials": 100_000, "db": Path(folder, "scale.db"), "history": False, "callbacks": [meter]}
    ms.tune(WORKLOAD, target="cpu:*", cost_model=meter.model, **parts, **options)
    return meter


def add_nodes(cluster: LocalCluster, numbers: range, folder: str) -> None:
    for number in numbers:
        cluster.add_node(1, {"RAY_MSCHED_LOCK_DIR": f"{folder}/node-{number}"})


def nodes(cluster: LocalCluster, folder: str, counts: list[int]) -> None:
    print("nodes  trials/s  of one node's rate  of the ideal rate")
    rates = []
    for before, count in zip([0, *counts], counts, strict=False):
        add_nodes(cluster, range(before, count), folder)
        first, last = 8 * count, 32 * count
        rates.append(1 / simulate(last, TRIAL_SECONDS, folder).per_trial("wall", first, last) / count)
        rate = rates[-1]
        print(f"{count:5}  {rate * count:8.2f}  {rate / rates[0]:18.0%}  {rate * TRIAL_SECONDS:17.0%}")


def driver(cluster: LocalCluster, folder: str, trials: int, count: int) -> None:
    add_nodes(cluster, range(count), folder)
    meter = simulate(trials, 0.0, folder)
    print("     trials  wall ms  driver CPU ms  of which training  driver MB")
    for first, last in ((100, 200), (trials - 200, trials), (200, trials)):
        wall, cpu, training = (1e3 * meter.per_trial(x, first, last) for x in ("wall", "cpu", "training"))
        megabytes = meter.readings[last - 1].megabytes
        print(f"{first:5}-{last:5}  {wall:7.1f}  {cpu:13.2f}  {training:17.2f}  {megabytes:9.0f}")
    # Training takes a fixed share of the time at any rate of trials, and the rest has to fit beside it.
    saturation = (1 - TRAINING_SHARE) * TRIAL_SECONDS * 1e3 / (cpu - training)
    print(f"The driver saturates at {saturation:.0f} nodes that each take {TRIAL_SECONDS} s a trial.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["nodes", "driver"])
    parser.add_argument("--nodes", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--trials", type=int, default=2000, choices=range(400, 100_000, 100), metavar="N00")
    arguments = parser.parse_args()
    print(f"SIMULATION on {ms.target.probe_cpu()}")
    with tempfile.TemporaryDirectory() as folder, local_cluster() as cluster:
        if arguments.what == "nodes":
            nodes(cluster, folder, sorted(set(arguments.nodes)))
        else:
            driver(cluster, folder, arguments.trials, max(arguments.nodes))


if __name__ == "__main__":
    main()
