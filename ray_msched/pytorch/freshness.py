"""Telling when a model's weights must be packed again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

_refreshes = 0


def refresh_weights() -> None:
    """Make every compiled model pack its weights again, after a write that torch does not count.

    Those are writes through `.data` or a NumPy view, and to a tensor made under `torch.inference_mode()`.
    """
    global _refreshes
    _refreshes += 1


def state_of(weights: Sequence[Any]) -> object:
    """Equal for as long as those tensors are known to be unchanged."""
    return _refreshes, [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in weights]
