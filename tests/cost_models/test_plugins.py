import pkgutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

from cost_models import CheckedModel, CostModelError, MlpModel, list_cost_models, make_cost_model, model_name
from cost_models.registry import BUILT_IN, ENTRY_POINT_GROUP
from tests.cost_models.synthetic import candidates

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "experiments" / "plugin_example"


def declared(project):
    return tomllib.loads((project / "pyproject.toml").read_text())["project"]["entry-points"][
        ENTRY_POINT_GROUP
    ]


class Scripted:
    extractor = "its own"

    def __init__(self, seed=0, answer=None):
        self.seed, self.answer = seed, answer

    def update(self, features, seconds, groups):
        raise KeyError("no such column")

    def predict(self, features):
        return self.answer


def test_entry_points_are_the_built_in_models():
    assert {name: pkgutil.resolve_name(value) for name, value in declared(ROOT).items()} == BUILT_IN
    assert [model_name(make_cost_model(name)) for name in BUILT_IN] == list(BUILT_IN)


def test_the_example_is_found_through_its_entry_point(tmp_path, monkeypatch):
    info = tmp_path / "ridge_cost_model-0.1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: ridge-cost-model\nVersion: 0.1.0\n")
    (info / "entry_points.txt").write_text(f"[{ENTRY_POINT_GROUP}]\nridge = {declared(EXAMPLE)['ridge']}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)
    assert "ridge" in list_cost_models()
    model = make_cost_model("ridge", penalty=2.0)
    assert (model_name(model), model.penalty) == ("ridge", 2.0)


def test_class_gets_the_seed_and_instance_is_kept():
    model = make_cost_model(Scripted, seed=4)
    assert model.seed == 4
    assert make_cost_model(model, seed=5) is model
    assert CheckedModel(model).extractor == "its own"
    assert model_name(CheckedModel(model)) == "Scripted"
    assert model_name(type("Wider", (MlpModel,), {})()) == "Wider"


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("mpl", {}, r"(?s)Unknown cost model 'mpl'.*mlp, xgboost, analytic, random"),
        ("no_such_module:Model", {}, "could not be imported: ModuleNotFoundError"),
        ("json:Missing", {}, "could not be imported: AttributeError"),
        (":", {}, "could not be imported"),
        ("builtins:dict", {}, "no predict method"),
        ("mlp", {"widht": 3}, "unexpected keyword argument 'widht'"),
        ("mlp", {"steps": 0}, "out of range"),
        ("xgboost", {"depth": 1.5}, "out of range"),
        (Scripted(), {"width": 3}, "already made"),
        (None, {}, "not a cost model"),
    ],
)
def test_bad_specs_are_refused(spec, options, message):
    with pytest.raises(CostModelError, match=message):
        make_cost_model(spec, **options)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ([1, np.nan], "NaN"),
        ([1, np.inf], "infinity"),
        ([1], r"shape \(1,\)"),
        (None, "shape"),
        ("no", "failed"),
    ],
)
def test_broken_predictions_name_the_model(answer, message):
    with pytest.raises(CostModelError, match=f"'Scripted' .*{message}"):
        CheckedModel(Scripted(answer=answer)).predict(candidates(2))


def test_exception_names_the_model_and_the_method():
    with pytest.raises(CostModelError, match="'Scripted' failed in update: KeyError"):
        CheckedModel(Scripted()).update(candidates(1), np.ones(1), np.zeros(1))
