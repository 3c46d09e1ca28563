"""The Python half of caller.c: describes a program's arguments to it."""

from __future__ import annotations

import copy
import ctypes
import os
from collections.abc import Callable, Mapping
from ctypes import c_ssize_t, c_void_p, py_object
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ray_msched.codegen.program import ALIGNMENT, Argument, Program
from ray_msched.ir.dtypes import numpy_dtype
from ray_msched.runtime.call.library import Library
from ray_msched.runtime.call.memory import address, aligned_bytes, size_in_bytes
from ray_msched.runtime.toolchain.build import Artifact
from ray_msched.target import available_cpus

REFUSED = -1
_PF_FORKNOEXEC = 0x40


def _born_of_fork() -> bool:
    stat = Path("/proc/self/stat")
    return stat.exists() and bool(int(stat.read_bytes().rpartition(b")")[2].split()[6]) & _PF_FORKNOEXEC)


# Threads do not survive a fork, and a child would wait for them for ever. The parent may have
# started them through another library, before this module was imported.
forked = ctypes.c_int(_born_of_fork())
os.register_at_fork(after_in_child=lambda: setattr(forked, "value", 1))


class _Slot(ctypes.Structure):
    _fields_ = (
        ("dtype", py_object),
        ("shape", ctypes.POINTER(c_ssize_t)),
        *((name, c_ssize_t) for name in ("ndim", "itemsize", "bytes", "bound")),
        ("address", c_void_p),
    )


class _Plan(ctypes.Structure):
    _fields_ = (
        ("pack", c_void_p),
        ("run", c_void_p),
        ("slots", ctypes.POINTER(_Slot)),
        *((name, c_ssize_t) for name in ("inputs", "outputs", "passed_inputs", "threads")),
        ("forked", ctypes.POINTER(ctypes.c_int)),
        ("packed", c_void_p),
        ("workspace_offset", c_ssize_t),
        ("scratch_bytes", c_ssize_t),
        *((name, py_object) for name in ("idle_scratch", "new_scratch", "ndarray", "dtype_name")),
        ("pack_with", c_void_p),
        ("run_with", c_void_p),
        ("thread_limit", c_void_p),
        ("size_count", c_ssize_t),
        ("sizes", ctypes.POINTER(c_ssize_t)),
    )


class Caller:
    """Two builtin functions `(inputs, out) -> status` that run an artifact.

    `on_arrays` takes NumPy arrays that need no conversion; `on_addresses` also takes ints, on trust.
    `constants`, by position, are supplied on every call. If they are all of the program's constants they
    are packed now; otherwise every call packs. `allocate` makes aligned blocks of bytes. If
    `is_limited`, a call uses no more threads than the process allows OpenMP at that moment.
    """

    def __init__(
        self,
        artifact: Artifact,
        constants: Mapping[int, np.ndarray],
        *,
        allocate: Callable[[int], np.ndarray] = aligned_bytes,
        threads: int | None = None,
        is_limited: bool = True,
    ) -> None:
        program = self.program = artifact.program
        self.idle_scratch: list[np.ndarray] = []
        self.packed: np.ndarray | None = None
        self._library, self._allocate = Library(artifact), allocate
        self.threads = threads or usable_threads(artifact, self._library.places)
        self._thread_limit = self._library.thread_limit if is_limited else None
        pack = self._library.pack if program.packed_bytes else None
        is_complete = all(i in constants for i, input_ in enumerate(program.inputs) if input_.constant)
        if pack and is_complete:
            self.packed = allocate(program.packed_bytes)
            absent = dict.fromkeys(range(len(program.inputs)))
            pack_once, _ = self._functions(pack, None, {**absent, **constants}, outputs_bound=True)
            program.raise_for(pack_once((), (None,) * len(program.outputs)))
            pack = None
        self._pack, self._constants = pack, constants
        self._scratch_by_size: dict[int, list[np.ndarray]] = {}
        self.on_arrays, self.on_addresses = self._functions(pack, self._library.run, constants)

    def at(self, program: Program) -> Caller:
        """For the same code at other sizes. It shares the library, packed constants and workspaces."""
        self.idle_scratch.clear()  # this one has only packed
        other = copy.copy(self)
        other.program, other.idle_scratch = (
            program,
            self._scratch_by_size.setdefault(program.workspace_bytes, []),
        )
        other.on_arrays, other.on_addresses = other._functions(self._pack, self._library.run, self._constants)
        return other

    def reserve_scratch(self) -> None:
        """Make the first call's workspace now."""
        if self.program.workspace_bytes and not self.idle_scratch:
            self.idle_scratch.append(self._allocate(self._scratch_bytes()))

    def evict(self, array: np.ndarray) -> None:
        """Remove `array` from the processor's caches."""
        if array.size:
            self._library.caller.ms_evict(address(array), array.nbytes)

    def _scratch_bytes(self) -> int:
        """A call's own memory: room to pack into, unless that is done, and then the workspace."""
        to_pack = self.program.packed_bytes if self.packed is None else 0
        return -(-to_pack // ALIGNMENT) * ALIGNMENT + self.program.workspace_bytes

    def _functions(
        self,
        pack: int | None,
        run: int | None,
        bound: Mapping[int, np.ndarray | None],
        *,
        outputs_bound: bool = False,
    ) -> list[Callable[[tuple[Any, ...], Any], int]]:
        program = self.program
        slots = [_slot(argument, i in bound, bound.get(i)) for i, argument in enumerate(program.inputs)]
        slots += [_slot(argument, outputs_bound, None) for argument in program.outputs]
        scratch_bytes = self._scratch_bytes()
        plan = _Plan(
            pack=pack,
            run=run,
            slots=(_Slot * len(slots))(*slots),
            inputs=len(program.inputs),
            outputs=len(program.outputs),
            passed_inputs=len(program.inputs) - len(bound),
            threads=self.threads,
            forked=ctypes.pointer(forked),
            packed=None if self.packed is None else address(self.packed),
            workspace_offset=scratch_bytes - program.workspace_bytes,
            scratch_bytes=scratch_bytes,
            idle_scratch=self.idle_scratch,
            new_scratch=partial(self._allocate, scratch_bytes),
            ndarray=np.ndarray,
            dtype_name="dtype",
            pack_with=self._library.pack_with,
            run_with=self._library.run_with,
            thread_limit=self._thread_limit,
            size_count=len(program.size_values),
            sizes=(c_ssize_t * len(program.size_values))(*program.size_values),
        )
        owner = (ctypes.addressof(plan), plan, slots, self._library, dict(bound), self.packed)
        return [self._library.caller.ms_function(owner, addresses) for addresses in (0, 1)]


def usable_threads(artifact: Artifact, places: int = 0) -> int:
    """More threads than processors would spin against each other.

    Under OMP_PROC_BIND the calling thread is pinned to one of OpenMP's `places`, and its affinity misleads.
    """
    return min(artifact.program.target.threads, max(available_cpus(), places)) if artifact.openmp else 1


def _slot(argument: Argument, is_bound: bool, array: np.ndarray | None) -> _Slot:
    dtype, rank = numpy_dtype(argument.dtype), len(argument.shape)
    size = 0 if is_bound and array is None else size_in_bytes(argument)
    start = None if array is None else address(array)
    return _Slot(dtype, (c_ssize_t * rank)(*argument.shape), rank, dtype.itemsize, size, is_bound, start)
