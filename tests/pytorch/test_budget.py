"""How a model's trials are shared out."""

from collections import Counter
from dataclasses import replace

import torch
from torch import nn

import ray_msched as ms
from ray_msched.pytorch.budget import ByShare, cold_subgraphs
from ray_msched.pytorch.survey import Survey
from ray_msched.search.task import TaskStatus
from ray_msched.target import probe_cpu


def test_trials_go_by_share_of_the_time_within_each_band():
    def task(rows, weight, seconds):
        return TaskStatus(ms.workload(f"softmax:m={rows}"), probe_cpu(), weight, best_seconds=seconds)

    tasks, given = [task("1..64", 3, 1.0), task("1..64", 1, 1.0), task("1..4", 1, 0.001)], Counter()
    for _ in range(80):
        chosen = ByShare().next_task(tasks)
        chosen.trials += 1
        given[tasks.index(chosen)] += 1
    assert given == {0: 30, 1: 10, 2: 40}


def test_only_heavy_weights_that_overflow_the_cache_are_timed_cold():
    survey = Survey()
    with torch.no_grad():
        survey.run_compiled(nn.Sequential(nn.Linear(256, 256), nn.Softmax(1)), (torch.randn(2, 256),))
    cold = [cold_subgraphs(survey, replace(probe_cpu(), l3_bytes=size)) for size in (1 << 16, 1 << 20)]
    assert [[survey.uses[key].subgraph.dag.name[:5] for key in each] for each in cold] == [["addmm"], []]
