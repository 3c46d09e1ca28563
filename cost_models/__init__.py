"""Cost models: features in, scores out. Importing this package imports neither torch nor xgboost."""

from cost_models.analytic import AnalyticModel
from cost_models.boosted import XgboostModel
from cost_models.checked import CheckedModel
from cost_models.features import FEATURE_NAMES, FEATURE_VERSION
from cost_models.mlp import MlpModel
from cost_models.protocol import CostModel, CostModelError
from cost_models.registry import list_cost_models, make_cost_model, model_name
from cost_models.uniform import RandomModel

__all__ = [
    "FEATURE_NAMES",
    "FEATURE_VERSION",
    "AnalyticModel",
    "CheckedModel",
    "CostModel",
    "CostModelError",
    "MlpModel",
    "RandomModel",
    "XgboostModel",
    "list_cost_models",
    "make_cost_model",
    "model_name",
]
