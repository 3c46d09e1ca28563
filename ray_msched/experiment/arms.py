"""The arms: one for each point of the file's grid, or of the grid of each entry in its list of arms."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cost_models import CostModel, make_cost_model
from cost_models.registry import BUILT_IN
from ray_msched.errors import Error
from ray_msched.experiment.axes import Choice, Value, choices, option_values, read_seeds
from ray_msched.experiment.source import Source, listed
from ray_msched.search import TaskScheduler
from ray_msched.tuning.options import OPTIONS, Options, whole_number
from ray_msched.tuning.parts import find_part, make_part
from ray_msched.tuning.session import TASK_SCHEDULERS
from ray_msched.tuning.tasks import STRATEGIES, make_strategies, searches_default_space

BUDGETS = ("trials", "trials_per_task", "patience")
_NOT_PLAIN = (
    "strategy",
    "cost_model",
    "pretrained",
    "seed",
    *BUDGETS,
    "db",
    "address",
    "history",
    "progress",
)
PLAIN_OPTIONS = [name for name in OPTIONS if name not in _NOT_PLAIN]
KEYS = ("strategies", "cost_models", "seeds", *BUDGETS, "task_scheduler", *PLAIN_OPTIONS)

_PLURALS = {"strategy": "strategies", "cost_model": "cost_models", "seed": "seeds"}


@dataclass(frozen=True)
class Arm:
    label: str
    """Says all that sets the arm apart, so that it keeps its records when others join the grid."""
    options: Options
    task_scheduler: TaskScheduler
    trials: int | None
    trials_per_task: int | None
    settings: dict[str, Any]
    """All of it as plain data."""


def read_arms(source: Source, common: Options) -> list[Arm]:
    if "arms" not in source.table:
        return _with_one_start(list(_grid(source, source.table, None, common)))
    arms: dict[str, list[Arm]] = {}
    with source.at("arms"):
        for entry in listed(source.table["arms"], "arms"):
            label = entry.get("label") if isinstance(entry, dict) else None
            if not isinstance(label, str) or not label.strip() or "/seed=" in label:
                raise Error('each arm is a table with a label. Write [[arms]], and then label = "...".')
            source.require_known(entry, ("label", *_PLURALS, *KEYS), "arms", label)
            own = {_PLURALS.get(key, key): value for key, value in entry.items()}
            if label in arms or len(own) < len(entry):
                with source.at("arms", label):
                    raise Error(f"the arm {label!r}, or one of its keys, is given twice. Keep one.")
            arms[label] = list(
                _grid(source.within("arms", label, keys=own), source.table | own, label, common)
            )
    return _with_one_start([arm for some in arms.values() for arm in some])


def _grid(source: Source, table: Mapping[str, Any], label: str | None, common: Options) -> Iterator[Arm]:
    with source.at("seeds"):
        seeds = read_seeds(table.get("seeds", 0))
    strategies = _parts(source, table, "strategies", "evolutionary", _strategy_class)
    models = _parts(source, table, "cost_models", "mlp", _model_class)
    axes = {key: _values(source, table, key) for key in (*BUDGETS, "task_scheduler", *PLAIN_OPTIONS)}
    labels = set()
    for strategy, model, seed, *point in itertools.product(strategies, models, seeds, *axes.values()):
        values = dict(zip(axes, point, strict=True))
        chosen = {key: value.made for key, value in values.items() if key in OPTIONS and key != "trials"}
        with source.at("strategies", strategy.name):
            options = replace(common, strategy=_make_strategy(strategy), seed=seed, **chosen)
            make_strategies(options, 1)  # refuses what is not a strategy
        learns = getattr(options.strategy, "uses_cost_model", True)
        names = [label] if label else []
        names += [str(strategy)] if not label or len(strategies) > 1 else []
        names += [str(model)] if learns and (not label or len(models) > 1) else []
        # A single budget is left out of the label, so that raising it continues the arm.
        full = "/".join([*names, f"seed={seed}", *filter(None, (value.label for value in point))])
        if full in labels:
            continue
        labels.add(full)
        with source.at("cost_models", model.name):
            made: CostModel = make_cost_model(model.name, seed=seed, **model.options)
        settings = {key: value.written for key, value in values.items()} | {
            "strategy": _resolved(strategy, type(options.strategy)),
            "cost_model": _resolved(model, type(made)) if learns else None,
            "seed": seed,
        }
        options = replace(
            options,
            cost_model=made if learns else "random",
            pretrained=bool(model.options.get("pretrained", True)),
        )
        scheduler, trials, each = (
            values[key].made for key in ("task_scheduler", "trials", "trials_per_task")
        )
        yield Arm(full, options, scheduler, trials, each, settings)


def _with_one_start(arms: list[Arm]) -> list[Arm]:
    """The same first trial for all, or none: the default schedule belongs to the default space."""
    pretrained = all(arm.options.pretrained for arm in arms)
    is_one_space = all(
        searches_default_space(arm.options) and arm.settings["rewrites"] == arms[0].settings["rewrites"]
        for arm in arms
    )
    return [
        replace(
            arm,
            options=replace(
                arm.options, pretrained=pretrained, default_start=arm.options.default_start and is_one_space
            ),
        )
        for arm in arms
    ]


def _parts(source: Source, table: Mapping[str, Any], key: str, default: str, find: Any) -> list[Choice]:
    with source.at(key):
        return [
            each
            for entry in listed(table.get(key, default), key)
            for each in choices(source, key, entry, find)
        ]


def _values(source: Source, table: Mapping[str, Any], key: str) -> list[Value]:
    with source.at(key):
        if key == "task_scheduler":
            found = _parts(source, table, key, "gradient", None)
            return [
                Value(
                    make_part(each.spec, "task scheduler", ["next_task"], TASK_SCHEDULERS),
                    each.spec,
                    f"{key}={each}" if len(found) > 1 else None,
                )
                for each in found
            ]
        if key not in table:
            default = OPTIONS[key].default if key in OPTIONS else None
            return [Value(default, default, None)]
        if key in BUDGETS:
            numbers = [whole_number(key, each, 1) for each in listed(table[key], key)]
            return [Value(n, n, f"{key}={n}" if isinstance(table[key], list) else None) for n in numbers]
        return option_values(source, key, table[key])


def _strategy_class(name: str) -> Any:
    found = find_part(name, "strategy", STRATEGIES)
    if not callable(found):
        raise Error(f"{name} is not a class. Name the strategy's class, so that each task gets its own.")
    return found


def _model_class(name: str) -> Any:
    if name in BUILT_IN or ":" in name:
        return find_part(name, "cost model", BUILT_IN)
    return lambda **options: None  # a plug-in's options are checked when it is made


def _make_strategy(choice: Choice) -> Any:
    try:
        return _strategy_class(choice.name)(**choice.options)
    except Exception as error:
        raise Error(f"The strategy {choice} could not be made: {error}") from error


def _resolved(choice: Choice, kind: type) -> dict[str, Any]:
    """With the defaults of today, which a later release may change."""
    parameters = inspect.signature(kind).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    defaults.pop("seed", None)
    return {"name": choice.name, "options": defaults | choice.options}
