"""The default model: a small network that corrects the analytic estimate of every store."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import safetensors.numpy
from threadpoolctl import ThreadpoolController

from cost_models import saved
from cost_models.features import FEATURE_NAMES
from cost_models.network import Network, initial_weights, mean_input
from cost_models.protocol import CostModelError
from cost_models.replay import Group, ReplaySet, checked_lessons
from cost_models.stores import Stores, check_features

PRETRAINED = Path(__file__).with_name("pretrained.safetensors")

_thread_pools = functools.cache(ThreadpoolController)
_IS_GPU = FEATURE_NAMES.index("is_gpu")
_PREFIXES = {"cpu": "", "cuda": "gpu."}  # of each kind's tensors in a file
_WIDTH = 64
_LEARNING_RATES = {"cold": 0.1, "pretrained": 0.03}


@dataclass
class _Learning:
    """One kind of device's network, the one that it started as, and what it has been shown."""

    network: Network
    anchor: Network
    replay: ReplaySet = field(default_factory=ReplaySet)


class MlpModel:
    """Starts from the shipped weights, or from the file `weights`, and moves as measurements justify.

    With `pretrained=False`, with a `width` of your own, and on a GPU, it starts as the analytic model.
    An update costs `steps` batches of at most `batch_size` candidates, however many have been measured.
    `prior_strength` is how hard the weights are pulled back to their start; the pull fades as samples gather.
    """

    name = "mlp"

    def __init__(
        self,
        seed: int = 0,
        *,
        pretrained: bool = True,
        width: int | None = None,
        steps: int = 24,
        batch_size: int = 64,
        learning_rate: float | None = None,
        prior_strength: float = 3.0,
        weights: str | Path | None = None,
    ) -> None:
        counts = (_WIDTH if width is None else width, steps, batch_size - 1)
        counts_fit = all(isinstance(count, int) and count > 0 for count in counts)
        if not (counts_fit and (learning_rate is None or learning_rate > 0) and prior_strength >= 0):
            raise CostModelError(
                "The mlp model's options are out of range.\nFix: give whole numbers with width and steps "
                ">= 1 and batch_size >= 2, a learning_rate > 0 and a prior_strength >= 0."
            )
        self._steps, self._batch_size = steps, batch_size
        self._learning_rate, self._prior_strength = learning_rate, prior_strength
        self._rng = np.random.default_rng(seed)
        self._cold = Network(initial_weights(counts[0], self._rng))
        # A GPU's times say nothing of a processor's, so each has a network of its own.
        self._kinds = {kind: _Learning(self._cold, self._cold) for kind in _PREFIXES}
        self.trained_on: set[str] | None = set()
        """The hashes of the workloads that it has learned from; None for weights that do not say."""
        if weights is not None or (pretrained and width is None):
            self.load(Path(weights or PRETRAINED))

    def starts_cold(self, kind: str = "cpu") -> bool:
        """Whether it began with no weights for that kind of target."""
        return self._kinds[kind].anchor.centre is None

    def update(self, features: Sequence[np.ndarray], seconds: np.ndarray, groups: np.ndarray) -> None:
        seconds, groups = checked_lessons(features, seconds, groups)
        for learning, places in self._by_kind(features):
            if changed := learning.replay.add([features[i] for i in places], seconds[places], groups[places]):
                self._fine_tune(learning, changed)

    def pretrain(self, features: Sequence[np.ndarray], seconds: np.ndarray, groups: np.ndarray) -> None:
        """Start again from weights fitted to all of these at once. It takes some seconds per thousand."""
        from cost_models import pretraining

        seconds, groups = checked_lessons(features, seconds, groups)
        for learning, places in self._by_kind(features):
            lessons = ReplaySet()
            if lessons.add([features[i] for i in places], seconds[places], groups[places]):
                learning.network = learning.anchor = pretraining.fit(self._cold, lessons.groups, self._rng)

    def predict(self, features: Sequence[np.ndarray]) -> np.ndarray:
        scores = np.zeros(len(features))
        # Idle BLAS threads spin for a while, and would disturb the next timing.
        with _thread_pools().limit(limits=1, user_api="blas"):
            for learning, places in self._by_kind(features):
                scores[places] = -learning.network.log_costs(Stores.of([features[i] for i in places]))
        return scores

    def save(self, path: Path) -> None:
        tensors = {
            _PREFIXES[kind] + name: values
            for kind, learning in self._kinds.items()
            if kind == "cpu" or learning.network.centre is not None
            for name, values in learning.network.as_tensors().items()
        }
        seen = {} if self.trained_on is None else {"trained_on": " ".join(sorted(self.trained_on))}
        saved.write_whole(path, safetensors.numpy.save(tensors, metadata=saved.header(MlpModel.name) | seen))

    def load(self, path: Path) -> None:
        with (
            saved.loading(path, MlpModel.name),
            safetensors.safe_open(Path(path).expanduser(), "numpy") as file,
        ):
            columns = saved.check_header(file.metadata() or {}, MlpModel.name, path)
            seen = file.metadata().get("trained_on")
            found: dict[str, dict[str, np.ndarray]] = {"cpu": {}}
            for name in list(file.keys()):
                kind = "cuda" if name.startswith(_PREFIXES["cuda"]) else "cpu"
                tensor = file.get_tensor(name).astype(np.float32)
                found.setdefault(kind, {})[name.removeprefix(_PREFIXES[kind])] = tensor
            networks = {kind: Network.from_tensors(tensors, columns) for kind, tensors in found.items()}
        self.trained_on = None if seen is None else set(seen.split())
        for kind, learning in self._kinds.items():
            learning.network = learning.anchor = networks.get(kind, self._cold)

    def _by_kind(self, features: Sequence[np.ndarray]) -> list[tuple[_Learning, list[int]]]:
        check_features(features)
        places: dict[str, list[int]] = {}
        for place, rows in enumerate(features):
            places.setdefault("cuda" if len(rows) and rows[0, _IS_GPU] == 1 else "cpu", []).append(place)
        return [(self._kinds[kind], each) for kind, each in places.items()]

    def _fine_tune(self, learning: _Learning, changed: list[Group]) -> None:
        from cost_models import training

        everyone, network = learning.replay.groups, learning.network
        if network.centre is None:
            seen = Stores.of([rows for group in changed for rows in group.features])
            network = replace(network, centre=mean_input(seen))
        batches = []
        whole: dict[Group, training.Batch] = {}  # a group that fits one batch is prepared once
        for step in range(self._steps):
            pool = everyone if step % 2 else changed  # revisiting the others keeps them from being forgotten
            group = pool[self._rng.integers(len(pool))]
            if group not in whole or len(group) > self._batch_size:
                drawn, log_seconds = group.draw(self._batch_size, self._rng)
                whole[group] = training.Batch(Stores.of(drawn), log_seconds, network)
            batches.append(whole[group])
        weights = training.fit(
            network.weights,
            learning.anchor.weights,
            batches,
            learning_rate=self._learning_rate
            or _LEARNING_RATES["cold" if network.seen is None else "pretrained"],
            pull=self._prior_strength / sum(map(len, everyone)),
        )
        each = max(self._batch_size // len(everyone), 1)
        latest = Stores.of([rows for group in everyone for rows in group.features[-each:]])
        with _thread_pools().limit(limits=1, user_api="blas"):
            learning.network = replace(network, weights=weights).levelled(learning.network, latest)
