"""`tune_model` and `compile_model`. They import torch only when called, and that counts as tuning time."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray_msched.pytorch.summary import ModelSummary
    from ray_msched.runtime import Kernel
    from ray_msched.target import Target


def tune_model(
    model: Callable[..., Any] | str | os.PathLike[str],
    example_inputs: Any = None,
    *,
    seconds: float | None = None,
    db: str | os.PathLike[str] = "tuning.db",
    target: str | Target = "cpu",
    tolerance: float | None = None,
    dynamic_shapes: Any = None,
    weights: str | None = None,
    **options: Any,
) -> ModelSummary:
    """Tune a PyTorch model's subgraphs for inference, for `compile_model` and the torch.compile backend.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. Equal subgraphs are one
    task, weighted by their count. Takes the options of `tune_many`; with no budget, it is 64 trials a task.
    `tolerance` is each subgraph's. `dynamic_shapes` and `weights` are as for `compile_model`.
    """
    started = time.monotonic()
    from ray_msched.pytorch import tuning

    return tuning.tune_model(
        started,
        model,
        example_inputs,
        target,
        tolerance,
        dynamic_shapes,
        weights,
        {"seconds": seconds, "db": db, **options},
    )


def compile_model(
    model: Callable[..., Any] | str | os.PathLike[str],
    example_inputs: Any = None,
    db: str | os.PathLike[str] | None = "tuning.db",
    dynamic_shapes: Any = None,
    tolerance: float | None = None,
    weights: str | None = None,
    *,
    target: str | Target | None = None,
    threads: int | None = None,
) -> Kernel:
    """The whole model as one kernel, which takes its input tensors and gives its outputs, both flattened.

    `model`, `example_inputs` and `dynamic_shapes` are as for `torch.export.export`, or `model` is a `.pt2`
    file. A subgraph that `db` lacks gets an untuned schedule. Buffers that the model changes are the kernel's
    state. `weights` stores matrices as "bfloat16", "int8" or "int4". Raises Error, with every operator that
    cannot be imported.
    """
    from ray_msched.pytorch import model as whole

    return whole.compile_model(model, example_inputs, db, dynamic_shapes, tolerance, weights, target, threads)
