"""The per-store network of the `mlp` model: its inputs, its weights and its forward pass."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cost_models.features import FEATURE_NAMES, PLAIN_FEATURES
from cost_models.stores import Stores

Weights = dict[str, np.ndarray]

INPUTS = len(FEATURE_NAMES) + 1  # and the store's share of the estimate
# Fixed, not fitted: a column that barely varies in eight samples must not be blown up to look important.
_SCALE = np.array([1.0 if name in PLAIN_FEATURES else 0.25 for name in FEATURE_NAMES] + [1.0], np.float32)
_LARGEST_CORRECTION = 30.0
_BEYOND_RANGE = 0.2
TINY = 1e-30  # keeps the logarithm finite for a candidate without stores


@dataclass(frozen=True)
class Network:
    """`centre` is the mean input, which the first training fixes for good; until then it corrects nothing.

    `seen` has the least and the greatest of each input in pretraining. Beyond those, as on a much larger
    processor, an input counts for less, since the network would only be guessing.
    `level` is added to every log cost, and so changes no ranking.
    """

    weights: Weights
    centre: np.ndarray | None = None
    seen: np.ndarray | None = None
    level: np.ndarray | None = None

    def inputs(self, stores: Stores) -> np.ndarray:
        inputs = scaled_inputs(stores)
        if self.seen is not None:
            inputs += (1 - _BEYOND_RANGE) * (inputs.clip(*self.seen) - inputs)
        return inputs - self.centre

    def log_costs(self, stores: Stores) -> np.ndarray:
        if self.centre is None:
            return stores.log_cycles
        factors = np.exp(correction(self.weights, self.inputs(stores)))
        totals = np.bincount(stores.owner, factors * stores.share, len(stores.log_cycles))
        costs = np.log(totals + TINY) + self.weights["trust"] * stores.log_cycles
        return costs if self.level is None else costs + self.level

    def levelled(self, earlier: Network, stores: Stores) -> Network:
        """With the same mean on `stores`. A ranking loss alone lets scores wander between updates."""
        drift = replace(self, level=None).log_costs(stores) - earlier.log_costs(stores)
        return replace(self, level=np.array([-drift.mean()], np.float32))

    def as_tensors(self) -> Weights:
        extras = {"centre": self.centre, "seen": self.seen, "level": self.level}
        return self.weights | {name: values for name, values in extras.items() if values is not None}

    @classmethod
    def from_tensors(cls, found: Weights, columns: int) -> Network:
        """`columns` is how many features it was trained on. It takes no notice of those added since."""
        layout = initial_weights(len(found["last"]), np.random.default_rng(0))
        shapes = {name: values.shape for name, values in layout.items()} | {
            "centre": (INPUTS,),
            "seen": (2, INPUTS),
            "level": (1,),
        }
        added, found = [columns] * (INPUTS - 1 - columns), dict(found)
        for name in found.keys() & {"first", "linear", "relevance", "centre", "seen"} if added else ():
            found[name] = np.insert(found[name], added, name == "relevance", axis=int(name == "seen"))
        for name, values in found.items():
            if values.shape != shapes.get(name) or not np.isfinite(values).all():
                raise ValueError(f"its tensor {name!r} is malformed")
        return cls({name: found[name] for name in layout}, *map(found.get, ("centre", "seen", "level")))


def initial_weights(width: int, rng: np.random.Generator) -> Weights:
    """Both paths to the output start at zero, so the untrained network corrects nothing."""
    weights = {
        "first": rng.normal(0, INPUTS**-0.5, (INPUTS, width)),
        "first_bias": np.zeros(width),
        "second": rng.normal(0, (2 / width) ** 0.5, (width, width)),
        "second_bias": np.zeros(width),
        "last": np.zeros(width),
        "linear": np.zeros(INPUTS),
        "relevance": np.ones(INPUTS),  # a factor per input, so that a few telling ones stand out quickly
        "trust": np.ones(1),  # the slope of log time against the analytic estimate
    }
    return {name: values.astype(np.float32) for name, values in weights.items()}


def scaled_inputs(stores: Stores) -> np.ndarray:
    return np.concatenate([stores.rows, stores.share[:, None]], axis=1, dtype=np.float32) * _SCALE


def mean_input(stores: Stores) -> np.ndarray:
    """The mean over stores, each counting for its share of the time."""
    total = (scaled_inputs(stores) * stores.share[:, None]).sum(axis=0)
    return (total / max(stores.share.sum(), 1.0)).astype(np.float32)


def correction(weights: Mapping[str, Any], inputs: Any) -> Any:
    """What to add to each store's log cycles. Takes torch tensors to train and NumPy arrays to predict."""
    inputs = inputs * weights["relevance"]
    hidden = (inputs @ weights["first"] + weights["first_bias"]).clip(0)
    hidden = (hidden @ weights["second"] + weights["second_bias"]).clip(0)
    output = hidden @ weights["last"] + inputs @ weights["linear"]
    return output.clip(-_LARGEST_CORRECTION, _LARGEST_CORRECTION)
