"""Generated source and what a caller must know to run it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace

from ray_msched.errors import Error
from ray_msched.target import Target
from ray_msched.target.isa import EXTENSIONS

ALIGNMENT = 64
VECTOR_ALIGNMENT = 16


@dataclass(frozen=True)
class Argument:
    name: str
    dtype: str
    shape: tuple[int, ...]
    constant: bool = False


@dataclass(frozen=True)
class Launch:
    """One CUDA kernel of a program. One that `packs` reads only constants, and may run once for all calls."""

    name: str
    blocks: int
    threads: int
    shared_bytes: int
    packs: bool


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
    A parallel program also has `ms_pack_with` and `ms_run_with`, whose last argument starts the threads.

    Both return 0, or `n` when an index taken from data was out of range, as `index_errors[n - 1]`
    describes. `MS_ENTRY` is empty unless it is defined before the source.

    For a GPU, the source is CUDA, with the kernels that `launches` lists in order. Each takes the inputs,
    the outputs, `packed` and `workspace`, all aligned to `VECTOR_ALIGNMENT`. With `index_errors`, the status
    is an int at `status_offset` in the workspace, which the caller clears.
    """

    source: str
    target: Target
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    workspace_bytes: int = 0
    packed_bytes: int = 0
    parallel: bool = False
    index_errors: tuple[str, ...] = ()
    launches: tuple[Launch, ...] = ()

    def raise_for(self, status: int) -> None:
        if 0 < status <= len(self.index_errors):
            raise Error(self.index_errors[status - 1])
        if status:
            raise Error(f"The kernel returned the unknown status {status}. Build it again.")

    @property
    def needs(self) -> Target:
        """Its target, with only the extensions that the source uses."""
        used = tuple(name for name in self.target.extensions if EXTENSIONS[name].macro in self.source)
        return self.target if used == self.target.extensions else replace(self.target, extensions=used)

    @property
    def isa(self) -> str:
        """As in `armv8-a+dotprod`."""
        return "+".join((self.target.isa, *self.needs.extensions))

    @property
    def status_offset(self) -> int:
        return self.workspace_bytes - ALIGNMENT

    @property
    def digest(self) -> str:
        """Identifies the source. Labels never reach it, so renaming a tensor changes nothing."""
        return hashlib.sha256(self.source.encode()).hexdigest()[:16]
