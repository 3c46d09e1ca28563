"""`tune` and `tune_many`. Each starts its clock before importing the machinery, as that is start-up too."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray_msched.ir import ComputeDAG
    from ray_msched.target import Target
    from ray_msched.tuning.result import TuneResult


def tune(
    dag: ComputeDAG | str,
    *,
    trials: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    db: str | os.PathLike[str] | None = "tuning.db",
    target: str | Target | None = None,
    threads: int | None = None,
    cost_model: Any = "mlp",
    strategy: Any = "evolutionary",
    address: str | None = None,
    space: Any = None,
    rules: Sequence[Any] | None = None,
    mutators: Sequence[Any] | None = None,
    postprocs: Sequence[Any] | None = None,
    builder: Any = None,
    runner: Any = None,
    callbacks: Sequence[Any] | None = None,
    inputs: Sequence[Any] | None = None,
    reference: Callable[..., Any] | None = None,
    history: bool = True,
    pretrained: bool = True,
    transfer: bool = True,
    cache: str = "warm",
    deterministic: bool = False,
    patience: int | None = None,
    wait_for_nodes: float = 0.0,
    progress: bool = False,
) -> TuneResult:
    """Search for the fastest kernel of `dag`, a ComputeDAG or a workload's name.

    Args:
        trials, seconds: New candidates, and wall time with start-up. The first reached ends the run;
            with neither, it is 64 trials.
        db: The SQLite file that gets every trial, and whose earlier ones warm the search. None keeps none.
        target, threads: The device; this machine by default.
        address: None starts a private Ray, unless the caller has initialised one. HOST:PORT or "auto"
            joins a cluster. "in-process" uses no Ray.
        cost_model, strategy, space, builder, runner: A name, `module:Class`, a class or an object.
        rules, mutators, postprocs, callbacks: Lists of such parts, in place of the default ones.
        inputs: Arrays to check and time with, in place of random ones.
        reference: The function that the kernel will replace: checked first, and raced last.
        history: If false, earlier records are ignored.
        pretrained: If false, the shipped weights are not used: the MLP starts as the analytic model.
        transfer: If false, a new workload does not start from the records of similar ones.
        cache: "cold" times kernels with their inputs out of cache.
        deterministic: Gives up some overlap, so that equal seeds and timings give equal searches.
        patience: Stop after this many trials in a row that gain less than 1%.
        wait_for_nodes: Seconds to wait for a node that offers the target.
        progress: Report on standard error.

    Raises NotTuned if no candidate worked.
    """
    given = dict(locals())
    started = time.monotonic()
    from ray_msched.tuning import session

    return session.tune_one(started, **given)


def tune_many(
    workloads: Sequence[ComputeDAG | str],
    *,
    weights: Sequence[float] | None = None,
    targets: Sequence[str | Target] = ("cpu",),
    task_scheduler: Any = "gradient",
    **options: Any,
) -> list[TuneResult]:
    """Tune each workload on each target, under one budget and with one cost model.

    Takes the options of `tune`; with no budget, it is 64 trials a task. A weight is how often its
    workload runs. `cpu:*` stands for every kind of node. Results come by workload and then by target,
    and one that has no kernel has an `error`.
    """
    started = time.monotonic()
    from ray_msched.tuning import session

    return session.tune_all(started, workloads, weights, targets, task_scheduler, options)
