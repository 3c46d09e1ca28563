"""One call of `tune` or `tune_many`: from checking its input to stopping its workers."""

from __future__ import annotations

import os
import random
import sys
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from ray_msched.cluster import choose_targets, connect, runs_on_this_machine
from ray_msched.database import Database
from ray_msched.errors import Error, NotTuned
from ray_msched.ir import ComputeDAG
from ray_msched.ir.bands import bands_of, limits_in
from ray_msched.runtime import Problem, check_reference, device_lock, race
from ray_msched.runtime.toolchain.scratch import clear_abandoned, scratch_folder
from ray_msched.search import (
    GradientBased,
    LocalBuilder,
    LocalRunner,
    LocalWorkers,
    RoundRobin,
    Settings,
    Task,
    TaskScheduler,
    Workers,
    run_tasks,
)
from ray_msched.search.budget import DEFAULT_TRIALS
from ray_msched.search.driver import Parts
from ray_msched.search.learner import TorchImport, starts_cold
from ray_msched.search.sharing import count_drivers, run_in_shares
from ray_msched.space import defaults
from ray_msched.space.variants import tolerance_hint
from ray_msched.target import Target, can_run
from ray_msched.target.resolve import check_target
from ray_msched.tuning.kernels import as_dag
from ray_msched.tuning.options import DEFAULT_DB, OPTIONS, Options, Part, require_positive
from ray_msched.tuning.parts import make_part, make_parts
from ray_msched.tuning.result import Race, TuneResult
from ray_msched.tuning.signals import unwinding_on_signals
from ray_msched.tuning.tasks import make_tasks, space_parts

TASK_SCHEDULERS: dict[str, type] = {"gradient": GradientBased, "round-robin": RoundRobin}

_STOPPING_SECONDS, _RACE_SECONDS = 0.15, 1.3


def tune_one(
    started: float,
    dag: ComputeDAG | str,
    target: str | Target | None,
    inputs: Sequence[Any] | None,
    reference: Callable[..., Any] | None,
    options: Options,
) -> TuneResult:
    problem = Problem(as_dag(dag), inputs=inputs)
    if reference is not None:
        if not callable(reference):
            raise Error(f"reference must be a function of the inputs, not {type(reference).__name__}.")
        with device_lock().shared():
            check_reference(problem.dag, reference, problem)
    reserve = _RACE_SECONDS if reference is not None else 0.0
    (result,) = _run([problem], [1.0], [target], "round-robin", options, started, reserve, one_target=True)
    if result.error:
        raise NotTuned(result.error)
    if (
        options.space is None
        and options.rewrites is None
        and (hint := tolerance_hint(problem.dag, defaults(result.target).rewrites))
    ):
        print(hint, file=sys.stderr)
    if reference is not None and can_run(result.target):
        arrays = problem.arrays()
        constants = {t: array for t, array in zip(problem.dag.inputs, arrays, strict=True) if t.constant}
        kernel = result.kernel().with_constants(constants) if constants else result.kernel()
        result.race = Race(*race(kernel, reference, arrays))
        result.wall_seconds = time.monotonic() - started
    return result


def tune_all(
    started: float,
    workloads: Sequence[ComputeDAG | str],
    weights: Sequence[float] | None,
    targets: Sequence[str | Target],
    task_scheduler: Part[TaskScheduler],
    options: dict[str, Any],
    reserve: float = 0.0,
    one_target: bool = False,
) -> list[TuneResult]:
    if unknown := options.keys() - OPTIONS.keys():
        raise Error(f"tune_many has no option {min(unknown)!r}. It takes {', '.join(OPTIONS)}.")
    for name, values in (("workloads", workloads), ("targets", targets)):
        if not isinstance(values, list | tuple) or not values:
            raise Error(f"{name} must be a list of at least one, not {values!r}.")
    weights = [1.0] * len(workloads) if weights is None else list(weights)
    if len(weights) != len(workloads):
        raise Error(f"There are {len(weights)} weights for {len(workloads)} workloads. Give one each.")
    for weight in weights:
        require_positive("A weight", weight)
    problems = [Problem(as_dag(dag)) for dag in workloads]
    if len({problem.key for problem in problems}) < len(problems):
        raise Error("Two of the workloads are the same computation. List it once, with their weights added.")
    return _run(problems, weights, targets, task_scheduler, Options(**options), started, reserve, one_target)


def _run(
    problems: Sequence[Problem],
    weights: Sequence[float],
    specs: Sequence[str | Target | None],
    task_scheduler: Part[TaskScheduler],
    options: Options,
    started: float,
    reserve: float = 0.0,
    one_target: bool = False,
) -> list[TuneResult]:
    groups = [_band_problems(problem) for problem in problems]
    bands: dict[str, Problem] = {}
    shares: dict[str, float] = defaultdict(float)
    for group, weight in zip(groups, weights, strict=True):
        for band in group:  # two ranges may have a band in common
            bands.setdefault(band.dag.structural_hash, band)
            shares[band.dag.structural_hash] += weight / len(group)

    def tasks_for(targets: list[Target]) -> list[Task]:
        if one_target and len(targets) > 1:
            names = "".join(f"\n  {target.name}" for target in targets)
            raise Error(f"There are {len(targets)} kinds of node. Name one, or use tune_many for all:{names}")
        return make_tasks(options, list(bands.values()), list(shares.values()), targets)

    settings = Settings(
        trials=options.trials,
        seconds=options.seconds,
        started=started,
        reserve=reserve + _STOPPING_SECONDS,
        cache=options.cache,
        history=options.history,
        deterministic=options.deterministic,
        wait_for_nodes=options.wait_for_nodes,
    )
    description = {name: _described(value) for name, value in vars(options).items()}
    total = (
        options.trials if options.trials or options.seconds or not one_target else DEFAULT_TRIALS * len(bands)
    )
    results = run_session(tasks_for, specs, task_scheduler, options, settings, description, total)
    found = {(each.dag.structural_hash, each.target): each for each in results}
    return [
        TuneResult._of_bands([found[band.dag.structural_hash, target] for band in group])
        for group in groups
        for target in dict.fromkeys(each.target for each in results)
    ]


def _band_problems(problem: Problem) -> list[Problem]:
    """Given inputs go to the narrowest band that holds them."""
    if not problem.dag.sizes:
        return [problem]
    bands, point = bands_of(problem.dag), problem.sized_cases[0][0]
    own = [
        each for each in bands if all(point[n] <= most for n, most in limits_in(each, problem.dag).items())
    ][-1]
    return [Problem(band, problem.seed, problem.inputs if band is own else None) for band in bands]


def run_session(
    tasks_for: Callable[[list[Target]], list[Task]],
    specs: Sequence[str | Target | None],
    task_scheduler: Part[TaskScheduler],
    options: Options,
    settings: Settings,
    description: dict[str, Any],
    total: int | None = None,
    announce: Callable[[Workers, list[Task]], None] = lambda workers, tasks: None,
) -> list[TuneResult]:
    """Check, connect, tune and stop. `total` sizes the progress bar, and `announce` precedes the search."""

    def tasks_on(workers: Workers, wait: float) -> list[Task]:
        chosen = [t for spec in specs for t in choose_targets(workers, spec, options.threads, wait)]
        return tasks_for(list({target.key: target for target in chosen}.values()))

    parts = Parts(
        make_part(options.builder or LocalBuilder, "builder", ["build"]),
        make_part(options.runner or LocalRunner, "runner", ["run"]),
        make_part(task_scheduler, "task scheduler", ["next_task"], TASK_SCHEDULERS),
    )
    callbacks = make_parts(options.callbacks, "callback") or []
    for spec in specs:
        check_target(spec, options.threads)
    with ExitStack() as stack:
        stack.enter_context(unwinding_on_signals())
        stack.callback(random.setstate, random.getstate())
        clear_abandoned()
        stack.callback(clear_abandoned)  # the folders of the builds that were cut short
        tasks: list[Task] = []
        travelling: list[Any] = []
        if runs_on_this_machine(options.address):  # then all bad input can be found before Ray starts
            with closing(LocalWorkers()) as here:
                tasks = tasks_on(here, 0.0)
        else:
            travelling = [parts.builder, parts.runner, *space_parts(options)]
        path = options.db or Path(stack.enter_context(scratch_folder()), DEFAULT_DB)
        database = stack.enter_context(Database(path))
        if options.progress:
            from ray_msched.tuning.progress import show_progress

            callbacks.append(stack.enter_context(show_progress(total)))
        workers = stack.enter_context(
            connect(options.address, lambda: TorchImport.begin(tasks, settings), travelling)
        )
        tasks = tasks or tasks_on(workers, options.wait_for_nodes)
        description = description | {"resolved_targets": sorted({task.context.target.name for task in tasks})}
        announce(workers, tasks)
        if options.progress and (cold := {t.context.target.name for t in tasks if starts_cold(t)}):
            print(f"The cost model starts cold on {' and '.join(sorted(cold))}.", file=sys.stderr)
        if (drivers := count_drivers(tasks, workers, settings)) > 1:
            outcomes = run_in_shares(
                drivers, tasks, database, workers, settings, parts, callbacks, description
            )
        else:
            outcomes = run_tasks(
                tasks,
                database,
                workers,
                settings,
                callbacks=callbacks,
                description=description,
                **parts._asdict(),
            )
    _warn_of_failing_parts(tasks)
    return [TuneResult(outcome, settings.elapsed) for outcome in outcomes]


def _warn_of_failing_parts(tasks: Sequence[Task]) -> None:
    """A part that raises costs only candidates, so the run would otherwise end without a word of it."""
    tally = sum((task.context.tally for task in tasks), Counter[tuple[str, str]]())
    for (name, outcome), count in tally.items():
        if outcome == "raised" and name != "replay":
            advice = "`ray-msched space` shows each part's error."
            warnings.warn(f"{name} raised on {count} candidates. {advice}", stacklevel=1)


def _described(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_described(each) for each in value]
    if isinstance(value, str | int | float | os.PathLike | None):
        return value
    return getattr(value, "__name__", type(value).__name__)
