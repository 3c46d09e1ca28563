"""From a name, `module:Class`, class or instance to a cost model."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

from cost_models.analytic import AnalyticModel
from cost_models.boosted import XgboostModel
from cost_models.mlp import MlpModel
from cost_models.protocol import CostModel, CostModelError
from cost_models.uniform import RandomModel

ENTRY_POINT_GROUP = "ray_msched.cost_models"
BUILT_IN: dict[str, type] = {
    "mlp": MlpModel,
    "xgboost": XgboostModel,
    "analytic": AnalyticModel,
    "random": RandomModel,
}


def list_cost_models() -> list[str]:
    """The built-in names, then those that installed packages add."""
    return [*BUILT_IN, *sorted(entry_points(group=ENTRY_POINT_GROUP).names - BUILT_IN.keys())]


def model_name(model: object) -> str:
    """The label in records and messages: the model's `name` attribute, or else its class's name."""
    name = vars(type(model)).get("name") or getattr(model, "__dict__", {}).get("name")
    return name if isinstance(name, str) else type(model).__name__  # a subclass is not its parent


def make_cost_model(spec: str | type | CostModel = "mlp", *, seed: int = 0, **options: Any) -> CostModel:
    """Return an instance as it is; call anything else with `seed=` and the options."""
    if isinstance(spec, str | type):
        factory = _find(spec) if isinstance(spec, str) else spec
        try:
            model = factory(seed=seed, **options)
        except CostModelError:
            raise
        except Exception as error:
            arguments = ", ".join(f"{key}={value!r}" for key, value in {"seed": seed, **options}.items())
            raise CostModelError(
                f"Cost model {spec!r} could not be made with ({arguments}): {type(error).__name__}: {error}\n"
                "Fix: check the options, and let the class accept `seed=`."
            ) from error
    elif options:
        raise CostModelError(
            f"Cost model {model_name(spec)!r} is already made, so it cannot take {', '.join(options)}.\n"
            "Fix: pass the options to its constructor."
        )
    else:
        model = spec
    missing = [method for method in ("update", "predict") if not callable(getattr(model, method, None))]
    if missing:
        raise CostModelError(
            f"{model_name(model)!r} is not a cost model: it has no {' or '.join(missing)} method.\n"
            f"Fix: implement cost_models.CostModel, or name one of: {', '.join(list_cost_models())}."
        )
    return model


def _find(spec: str) -> Callable[..., CostModel]:
    if spec in BUILT_IN:
        return BUILT_IN[spec]
    if ":" not in spec and spec not in list_cost_models():
        raise CostModelError(
            f"Unknown cost model {spec!r}.\n"
            f"Fix: name one of {', '.join(list_cost_models())}, or your own as module:Class."
        )
    try:
        return (
            pkgutil.resolve_name(spec) if ":" in spec else entry_points(group=ENTRY_POINT_GROUP)[spec].load()
        )
    except Exception as error:
        raise CostModelError(
            f"Cost model {spec!r} could not be imported: {type(error).__name__}: {error}\n"
            "Fix: install its package or put its folder on PYTHONPATH, and write it as module:Class."
        ) from error
