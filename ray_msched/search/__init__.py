"""Spending a budget of trials: strategies, task schedulers, builders, runners and the driver."""

from ray_msched.runtime import Measurement
from ray_msched.search.callback import MeasureCallback
from ray_msched.search.candidate import Candidate
from ray_msched.search.driver import Outcome, run_tasks
from ray_msched.search.evolutionary import Evolutionary
from ray_msched.search.optuna_search import OptunaSearch
from ray_msched.search.replay import ReplayFunc, ReplayTrace
from ray_msched.search.strategy import SearchSetup, SearchStrategy
from ray_msched.search.task import Settings, Task, TaskStatus
from ray_msched.search.task_scheduler import GradientBased, RoundRobin, TaskScheduler
from ray_msched.search.workers.builder import Builder, LocalBuilder
from ray_msched.search.workers.gpus import current_gpu
from ray_msched.search.workers.nodes import Node
from ray_msched.search.workers.pool import LocalWorkers, Workers
from ray_msched.search.workers.population import Population
from ray_msched.search.workers.runner import LocalRunner, RunInput, Runner

__all__ = [
    "Builder",
    "Candidate",
    "Evolutionary",
    "GradientBased",
    "LocalBuilder",
    "LocalRunner",
    "LocalWorkers",
    "MeasureCallback",
    "Measurement",
    "Node",
    "OptunaSearch",
    "Outcome",
    "Population",
    "ReplayFunc",
    "ReplayTrace",
    "RoundRobin",
    "RunInput",
    "Runner",
    "SearchSetup",
    "SearchStrategy",
    "Settings",
    "Task",
    "TaskScheduler",
    "TaskStatus",
    "Workers",
    "current_gpu",
    "run_tasks",
]
