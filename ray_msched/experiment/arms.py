"""The grid: one arm for each combination of strategy, cost model, seed and budget."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from cost_models import CostModel, make_cost_model
from cost_models.registry import BUILT_IN
from ray_msched.errors import Error
from ray_msched.experiment.source import Source, listed
from ray_msched.tuning.options import Options, whole_number
from ray_msched.tuning.parts import find_part
from ray_msched.tuning.tasks import STRATEGIES, make_strategies

BUDGETS = ("trials", "trials_per_task", "patience")


@dataclass(frozen=True)
class Choice:
    """A strategy or a cost model, with one value for each of its options."""

    name: str
    options: dict[str, Any]

    def __str__(self) -> str:
        options = ",".join(f"{key}={value}" for key, value in sorted(self.options.items()))
        return f"{self.name}({options})" if options else self.name


@dataclass(frozen=True)
class Arm:
    label: str
    """Says all that sets the arm apart, so that it keeps its records when others join the grid."""
    options: Options
    trials: int | None
    trials_per_task: int | None
    settings: dict[str, Any]


def read_arms(source: Source, common: Options) -> list[Arm]:
    numbers: dict[str, list[Any]] = {}
    for key in ("seeds", *BUDGETS):
        with source.at(key):
            given = listed(source.table.get(key, 0 if key == "seeds" else None), key)
            numbers[key] = [n if n is None else whole_number(key, n, int(key != "seeds")) for n in given]
    strategies = list(_choices(source, "strategies", "evolutionary", _strategy_class))
    models = list(_choices(source, "cost_models", "mlp", _model_class))
    arms: dict[str, Arm] = {}
    for strategy, model, seed, *limits in itertools.product(strategies, models, *numbers.values()):
        budget = dict(zip(BUDGETS, limits, strict=True))
        with source.at("strategies", strategy.name):
            options = replace(
                common, strategy=_make_strategy(strategy), seed=seed, patience=budget["patience"]
            )
            make_strategies(options, 1)  # refuses what is not a strategy
        with source.at("cost_models", model.name):
            made: CostModel = make_cost_model(model.name, seed=seed, **model.options)
        learns = getattr(options.strategy, "uses_cost_model", True)
        # A single budget is left out of the label, so that raising it continues the arm.
        varied = [f"{key}={budget[key]}" for key in BUDGETS if isinstance(source.table.get(key), list)]
        label = "/".join([str(strategy), *([str(model)] if learns else []), f"seed={seed}", *varied])
        settings = {"strategy": _resolved(strategy, type(options.strategy)), "seed": seed, **budget}
        settings["cost_model"] = _resolved(model, type(made)) if learns else None
        options = replace(options, cost_model=made if learns else "random")
        options = replace(options, pretrained=bool(model.options.get("pretrained", True)))
        arms.setdefault(label, Arm(label, options, budget["trials"], budget["trials_per_task"], settings))
    return list(arms.values())


def _choices(source: Source, key: str, default: str, find: Callable[[str], Any]) -> Iterator[Choice]:
    with source.at(key):
        for entry in listed(source.table.get(key, default), key):
            options = dict(entry) if isinstance(entry, dict) else {"name": entry}
            name = options.pop("name", None)
            if not isinstance(name, str):
                raise Error(f'{entry!r} has no name. Write "{default}", or {{ name = "{default}", ... }}.')
            with source.at(key, name):
                parameters = inspect.signature(find(name)).parameters
            if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
                source.require_known(options, [each for each in parameters if each != "seed"], key, name)
            for values in itertools.product(*(listed(value, option) for option, value in options.items())):
                yield Choice(name, dict(zip(options, values, strict=True)))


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
