"""What a large study costs.

python -m experiments.large_studies replay    # replayed trials a second, on one core
python -m experiments.large_studies grid      # a grid of 3,000 tasks: its first result, and its memory
python -m experiments.large_studies cluster   # a SIMULATION of 500 nodes, from costs measured on four
"""

from __future__ import annotations

import argparse
import heapq
import os
import random
import resource
import tempfile
import time
from pathlib import Path

import psutil

from experiments.scale import TRIAL_SECONDS, StandIn, add_nodes
from ray_msched.cluster import local_cluster
from ray_msched.database import Record
from ray_msched.experiment.plan import Plan, read_plan
from ray_msched.experiment.replaying import replay_plan
from ray_msched.experiment.running import run_plan
from ray_msched.search import TaskStatus
from ray_msched.search.sharing import NODES_FOR_A_DRIVER

WORKLOADS = [f"matmul:m={32 * n},n=256,k=256" for n in range(1, 21)]
FIVE_METHODS = """strategies = ["evolutionary", "replay-trace"]
cost_models = ["mlp", "analytic", "random", { name = "mlp", pretrained = false }]
"""
HERE = "experiments.large_studies"
STAND_INS = f"builder = '{HERE}:Instant'\nrunner = '{HERE}:Instant'\n"


class Instant(StandIn):
    def __init__(self) -> None:
        super().__init__(0.0)


class Watcher:
    """Reads the clocks of this process and of the search's drivers at some trials."""

    trials, at = 0, (1,)
    readings: list[tuple[float, float, float]]

    def apply(self, task: TaskStatus, record: Record) -> None:
        Watcher.trials += 1
        if Watcher.trials in self.at:
            children = psutil.Process().children(recursive=True)
            drivers = [each for each in children if "_ShareActor" in " ".join(each.cmdline())]
            self.readings.append(
                (time.time(), time.process_time(), sum(sum(d.cpu_times()[:2]) for d in drivers))
            )


def plan_of(folder: str, text: str) -> Plan:
    path = Path(tempfile.mkdtemp(dir=folder), "study.toml")
    path.write_text(f"format = 1\n{text}")
    return read_plan(path)


def replay(folder: str) -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for strategy, trials, seeds in (
        ("replay-trace", 500, 20),
        ("evolutionary", 100, 10),
        ("evolutionary", 500, 3),
    ):
        began = time.monotonic()
        text = (
            f"replay = 'shipped'\nstrategies = '{strategy}'\ntrials_per_task = {trials}\nseeds = '1..{seeds}'"
        )
        plan = plan_of(folder, text)
        done = sum(status.trials for status in replay_plan(plan, plan.db, "in-process"))
        print(
            f"{strategy}, {trials} trials a search: {done / (time.monotonic() - began):.0f} trials a second"
        )


def grid(folder: str) -> None:
    Watcher.readings = []
    text = f"workloads = {WORKLOADS}\n{FIVE_METHODS}seeds = '0..29'\ntrials_per_task = 2\n"
    plan = plan_of(folder, f"{text}{STAND_INS}callbacks = '{HERE}:Watcher'")
    results = run_plan(plan, plan.db)
    first = Watcher.readings[0][0] - psutil.Process().create_time()
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{len(results)} tasks: the first result after {first:.1f} s, and at most {megabytes:.0f} MB")


def cluster(folder: str) -> None:
    Watcher.readings, Watcher.at = [], (400, 1400)
    text = (
        f"workloads = {WORKLOADS[-1]!r}\n{FIVE_METHODS}seeds = '0..1'\ntrials_per_task = 150\ndrivers = 2\n"
    )
    with local_cluster() as nodes:
        add_nodes(nodes, range(4), folder)
        plan = plan_of(folder, f"{text}{STAND_INS}callbacks = '{HERE}:Watcher'")
        run_plan(plan, plan.db)
    _, recording, driving = ((last - first) / 1000 for first, last in zip(*Watcher.readings, strict=True))
    print(
        f"A trial costs its search's driver {1e3 * driving:.1f} ms, and the recorder {1e3 * recording:.2f} "
        "ms."
    )
    for count in (64, 500, 2000):
        print(f"SIMULATION of {count} nodes: {efficiency(count, driving, recording):.0%} efficient")


def efficiency(nodes: int, driving: float, recording: float, arms: int = 150) -> float:
    """Nodes queue for their driver, which takes its time from the node that it runs on.

    Arms and nodes are dealt whole, so the share with the most arms for each node ends last.
    """
    drivers = min(-(-nodes // NODES_FOR_A_DRIVER), arms)
    loads = [sum(arm * drivers // arms == share for arm in range(arms)) for share in range(drivers)]
    sizes = [0] * drivers
    for _ in range(nodes):
        sizes[min(range(drivers), key=lambda share: sizes[share] / loads[share])] += 1
    seconds = max(
        load / _trials_a_second(size, driving) for load, size in set(zip(loads, sizes, strict=True))
    )
    return min(arms / seconds, 1 / recording) * TRIAL_SECONDS / nodes


def _trials_a_second(nodes: int, driving: float, trials: int = 20_000) -> float:
    rng, free = random.Random(0), 0.0
    asking = [(0.0, node) for node in range(nodes)]
    for _ in range(trials):
        now, node = heapq.heappop(asking)
        free = max(free, now) + rng.expovariate(1 / driving)
        stolen = nodes * driving if node == 0 else 0.0
        heapq.heappush(asking, (free + rng.uniform(0.5, 1.5) * TRIAL_SECONDS + stolen, node))
    return trials / free


if __name__ == "__main__":
    from experiments import large_studies  # the module that the experiments name, which `__main__` is not

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["replay", "grid", "cluster"])
    with tempfile.TemporaryDirectory() as scratch:
        getattr(large_studies, parser.parse_args().what)(scratch)
