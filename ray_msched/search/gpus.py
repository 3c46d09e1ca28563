"""The GPUs of this machine, as their driver reports them."""

from __future__ import annotations

import functools
import subprocess

_QUERY = ("nvidia-smi", "--query-gpu=name,compute_cap,memory.total", "--format=csv,noheader")


@functools.cache
def list_gpus() -> tuple[str, ...]:
    """Each as in `NVIDIA H100 (sm_90, 81559 MiB)`. None without a working driver."""
    try:
        report = subprocess.run(_QUERY, capture_output=True, errors="replace", timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ()
    rows = [line.rsplit(", ", 2) for line in report.splitlines()]
    return tuple(f"{row[0]} (sm_{row[1].replace('.', '')}, {row[2]})" for row in rows if len(row) == 3)
