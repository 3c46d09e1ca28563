"""Generated source and what a caller must know to run it."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import le
from typing import Any

from ray_msched.errors import Error
from ray_msched.ir.domain import SizeDomain
from ray_msched.ir.sizes import shape_at
from ray_msched.target import Target
from ray_msched.target.isa import EXTENSIONS

ALIGNMENT = 64
VECTOR_ALIGNMENT = 16


@dataclass(frozen=True)
class Argument:
    name: str
    dtype: str
    shape: tuple[Any, ...]
    """Whole numbers, and Sizes."""
    constant: bool = False


@dataclass(frozen=True)
class Launch:
    """One CUDA kernel of a program. One that `packs` reads only constants, and may run once for all calls."""

    name: str
    blocks: int
    threads: int
    shared_bytes: int
    packs: bool
    band: int = 0


@dataclass(frozen=True)
class Band:
    """The calls that one schedule serves: those in which no size is above its limit."""

    limits: tuple[int, ...]
    workspace_bytes: int

    def test(self, variables: Sequence[str]) -> str:
        return " && ".join(f"{name} <= {limit}" for name, limit in zip(variables, self.limits, strict=True))


@dataclass(frozen=True)
class Model:
    """Of a program whose last two inputs are blocks of bytes: a model's weights, and its state.

    The state begins with a clock, which has a number for each label. At first it is a copy of the
    weights' first `initial_bytes`, followed by zeros.
    """

    steps: tuple[tuple[str, int], ...]
    """Each label, and how many steps have it."""
    initial_bytes: int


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
    With `sizes`, their values follow the outputs in `args`, in place of pointers. If they are all zero,
    `ms_pack` packs for every size.

    A parallel program also has `ms_pack_with` and `ms_run_with`, whose last argument starts the threads.

    Both return 0, or `n` when an index taken from data was out of range, as `index_errors[n - 1]`
    describes. `MS_ENTRY` is empty unless it is defined before the source.

    For a GPU, the source is CUDA, with the kernels that `launches` lists in order. Each takes the inputs,
    the outputs, `packed` and `workspace`, all aligned to `VECTOR_ALIGNMENT`, and then any sizes.
    With `index_errors`, the status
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
    sizes: tuple[SizeDomain, ...] = ()
    bands: tuple[Band, ...] = ()
    """With sizes: the narrowest first."""
    tile_edges: tuple[tuple[int, ...], ...] = ()
    """For each size, the values at which some tile is just full."""
    size_values: tuple[int, ...] = ()
    """What `at` has fixed them at."""
    packed_only: tuple[int, ...] = ()
    """The inputs that `ms_run` does not read. A saved kernel does not keep this."""
    model: Model | None = None

    def at(self, values: Mapping[str, int] | None) -> Program:
        """The same code, as a program of fixed shapes. With None, one that is only good for packing."""
        point = {each: each.low if values is None else values[each.name] for each in self.sizes}
        inputs, outputs = (
            tuple(replace(each, shape=shape_at(each.shape, point)) for each in arguments)
            for arguments in (self.inputs, self.outputs)
        )
        fixed = replace(self, inputs=inputs, outputs=outputs, sizes=(), bands=(), tile_edges=())
        if values is None:
            return replace(fixed, size_values=(0,) * len(point))
        number = next(n for n, band in enumerate(self.bands) if all(map(le, point.values(), band.limits)))
        return replace(
            fixed,
            workspace_bytes=self.bands[number].workspace_bytes,
            launches=tuple(each for each in self.launches if each.band == number),
            size_values=tuple(point.values()),
        )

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
