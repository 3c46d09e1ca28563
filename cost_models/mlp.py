"""The default model: a small network that corrects the analytic estimate of every store."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
from threadpoolctl import ThreadpoolController

from cost_models import network, saved
from cost_models.protocol import CostModelError
from cost_models.replay import Group, ReplaySet
from cost_models.stores import Stores

_thread_pools = functools.cache(ThreadpoolController)


class MlpModel:
    """Starts as the analytic model, and moves away from it as far as the measurements justify.

    An update costs `steps` batches of at most `batch_size` candidates, however many have been
    measured. `prior_strength` is how hard the weights are pulled back to where they started, which is
    the analytic model or the file given as `weights`; the pull fades as measurements gather.
    """

    name = "mlp"

    def __init__(
        self,
        seed: int = 0,
        *,
        width: int = 64,
        steps: int = 24,
        batch_size: int = 64,
        learning_rate: float = 0.1,
        prior_strength: float = 3.0,
        weights: str | Path | None = None,
    ) -> None:
        counts_fit = all(isinstance(count, int) for count in (width, steps, batch_size))
        if not (counts_fit and min(width, steps, batch_size - 1, learning_rate) > 0 and prior_strength >= 0):
            raise CostModelError(
                "The mlp model's options are out of range.\nFix: give whole numbers with width and steps "
                ">= 1 and batch_size >= 2, a learning_rate > 0 and a prior_strength >= 0."
            )
        self._steps, self._batch_size = steps, batch_size
        self._learning_rate, self._prior_strength = learning_rate, prior_strength
        self._rng = np.random.default_rng(seed)
        self._replay = ReplaySet()
        self._weights = self._anchor = network.initial_weights(width, self._rng)
        self._centre: np.ndarray | None = None  # of the inputs; the first training fixes it for good
        if weights is not None:
            self.load(Path(weights))

    def update(self, features: Sequence[np.ndarray], seconds: np.ndarray, groups: np.ndarray) -> None:
        changed = self._replay.add(features, seconds, groups)
        if not changed:
            return
        from cost_models import training

        everyone = self._replay.groups
        if self._centre is None:
            self._centre = _mean_input(Stores.of([rows for group in changed for rows in group.features]))
        batches = []
        whole: dict[Group, training.Batch] = {}  # a group that fits one batch is prepared once
        for step in range(self._steps):
            pool = everyone if step % 2 else changed  # revisiting the others keeps them from being forgotten
            group = pool[self._rng.integers(len(pool))]
            if group not in whole or len(group) > self._batch_size:
                drawn, log_seconds = group.draw(self._batch_size, self._rng)
                whole[group] = training.Batch(Stores.of(drawn), log_seconds, self._centre)
            batches.append(whole[group])
        self._weights = training.fit(
            self._weights,
            self._anchor,
            batches,
            learning_rate=self._learning_rate,
            pull=self._prior_strength / sum(map(len, everyone)),
        )

    def predict(self, features: Sequence[np.ndarray]) -> np.ndarray:
        stores = Stores.of(features)
        if self._centre is None:
            return -stores.log_cycles
        # Idle BLAS threads spin for a while, and would disturb the next timing.
        with _thread_pools().limit(limits=1, user_api="blas"):
            factors = np.exp(network.correction(self._weights, network.scaled_inputs(stores) - self._centre))
        totals = np.bincount(stores.owner, factors * stores.share, len(features))
        return -(np.log(totals + network.TINY) + self._weights["trust"] * stores.log_cycles)

    def save(self, path: Path) -> None:
        tensors = self._weights if self._centre is None else self._weights | {"centre": self._centre}
        saved.write_whole(path, safetensors.numpy.save(tensors, metadata=saved.header(MlpModel.name)))

    def load(self, path: Path) -> None:
        with saved.loading(path, MlpModel.name), safetensors.safe_open(path, "numpy") as file:
            saved.check_header(file.metadata() or {}, MlpModel.name, path)
            found = {name: file.get_tensor(name).astype(np.float32) for name in list(file.keys())}
            layout = network.initial_weights(len(found["last"]), np.random.default_rng(0))
            shapes = {name: values.shape for name, values in layout.items()} | {"centre": (network.INPUTS,)}
            for name, values in found.items():
                if values.shape != shapes.get(name) or not np.isfinite(values).all():
                    raise ValueError(f"its tensor {name!r} is malformed")
            self._weights = self._anchor = {name: found[name] for name in layout}
            self._centre = found.get("centre")


def _mean_input(stores: Stores) -> np.ndarray:
    """The mean over stores, each counting for its share of the time."""
    total = (network.scaled_inputs(stores) * stores.share[:, None]).sum(axis=0)
    return (total / max(stores.share.sum(), 1.0)).astype(np.float32)
