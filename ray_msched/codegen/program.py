"""Generated source and what a caller must know to run it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from ray_msched.target import Target

ALIGNMENT = 64


@dataclass(frozen=True)
class Argument:
    name: str
    dtype: str
    shape: tuple[int, ...]
    constant: bool = False


@dataclass(frozen=True)
class Program:
    """C source with two entry points; everything else in it is static.

        MS_ENTRY int ms_pack(void *const *args, void *packed, void *workspace, int threads);
        MS_ENTRY int ms_run(void *const *args, void *packed, void *workspace, int threads);

    `args` holds the inputs and then the outputs: C-contiguous, aligned to their element, and no
    output overlapping another argument. `ms_pack` reads constant inputs only and fills `packed`;
    `ms_run` reads `packed` and may still read any input. With `packed_bytes == 0`, `ms_pack` does
    nothing. Both blocks of memory are aligned to `ALIGNMENT`, and a workspace serves one call at a
    time. `threads` is between 1 and `target.threads`; with 1, OpenMP is never entered.

    Both return 0, or `n` when an index taken from data was out of range, as `index_errors[n - 1]`
    describes. `MS_ENTRY` is empty unless it is defined before the source.
    """

    source: str
    target: Target
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    workspace_bytes: int = 0
    packed_bytes: int = 0
    parallel: bool = False
    index_errors: tuple[str, ...] = ()

    @property
    def digest(self) -> str:
        """Identifies the source. Labels never reach it, so renaming a tensor changes nothing."""
        return hashlib.sha256(self.source.encode()).hexdigest()[:16]
