"""The GPU that a timing has been granted, and those that a machine has, usable or not."""

from __future__ import annotations

import functools
import subprocess
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from ray_msched.target import Gpu

Result = TypeVar("Result")

_QUERY = ("nvidia-smi", "--query-gpu=name,compute_cap,memory.total", "--format=csv,noheader")
_granted: ContextVar[Gpu | None] = ContextVar("gpu", default=None)


def current_gpu() -> Gpu | None:
    """In a runner's methods: the GPU to work on, or None for the processor."""
    return _granted.get()


def call_on(gpu: Gpu | None, function: Callable[..., Result], *arguments: Any) -> Result:
    token = _granted.set(gpu)
    try:
        return function(*arguments)
    finally:
        _granted.reset(token)


@functools.cache
def list_gpus() -> tuple[str, ...]:
    """Each as in `NVIDIA H100 (sm_90, 81559 MiB)`. None without a working driver."""
    try:
        report = subprocess.run(_QUERY, capture_output=True, errors="replace", timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ()
    rows = [line.rsplit(", ", 2) for line in report.splitlines()]
    return tuple(f"{row[0]} (sm_{row[1].replace('.', '')}, {row[2]})" for row in rows if len(row) == 3)
