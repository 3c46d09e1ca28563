"""`tune_model`. It starts its clock before importing torch and the machinery, as that is start-up too."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray_msched.pytorch.summary import ModelSummary
    from ray_msched.target import Target


def tune_model(
    model: Callable[..., Any],
    example_inputs: Any,
    *,
    seconds: float | None = None,
    db: str | os.PathLike[str] = "tuning.db",
    target: str | Target = "cpu",
    tolerance: float | None = None,
    **options: Any,
) -> ModelSummary:
    """Tune a PyTorch model's subgraphs for inference, for `torch.compile(model, backend="ray_msched")`.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. Equal subgraphs are one
    task, weighted by their count. Takes the options of `tune_many`; with no budget, it is 64 trials a task.
    `tolerance` is each subgraph's.
    """
    started = time.monotonic()
    from ray_msched.pytorch import tuning

    return tuning.tune_model(
        started, model, example_inputs, target, tolerance, {"seconds": seconds, "db": db, **options}
    )
