"""Loading compiled code into this process, and unloading it."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import itertools
import sys
import tempfile
import weakref
from typing import TypeVar

from ray_msched.errors import Error, MachineFault
from ray_msched.runtime.toolchain.build import Artifact
from ray_msched.target import can_run, probe_cpu, probe_gpus

_Loader = TypeVar("_Loader", bound=ctypes.CDLL)
_serial = itertools.count()
_openmp_runtimes: set[int] = set()


class LoadError(MachineFault):
    """The system could not load a compiled library."""


class NotAKernel(LoadError):
    """The library itself is at fault."""


class Library:
    """An artifact's entry points, valid while this object lives."""

    def __init__(self, artifact: Artifact) -> None:
        require_runnable(artifact)
        self.caller = load_caller(artifact.caller)
        loaded = _load(artifact.library, ctypes.CDLL)
        self.address_of = functools.partial(_address, loaded)
        self.pack, self.run = _address(loaded, "ms_pack"), _address(loaded, "ms_run")
        if not (self.pack and self.run):
            raise NotAKernel("This library lacks ms_pack or ms_run, so it is not a kernel. Build it again.")
        self.places: int = loaded.omp_get_num_places() if _address(loaded, "omp_get_num_places") else 0
        # Threads that OpenMP has bound to places are the user's choice, and the pool's would share one.
        self.pack_with, self.run_with = (
            0 if self.places else _address(loaded, f"ms_{name}_with") for name in ("pack", "run")
        )
        # Unloading an OpenMP runtime's last user would unload it under its threads: the first one stays.
        runtime = self.thread_limit = _address(loaded, "omp_get_max_threads")
        if runtime and runtime not in _openmp_runtimes:
            _openmp_runtimes.add(runtime)
        else:
            weakref.finalize(self, _ctypes.dlclose, loaded._handle).atexit = False


def require_runnable(artifact: Artifact) -> None:
    isa = artifact.program.isa
    if artifact.program.target.kind == "cuda":
        found = sorted({gpu.target.isa for gpu in probe_gpus()})
        if isa not in found:
            raise Error(
                f"This kernel needs a GPU of {isa}, and this machine has {', '.join(found)}. "
                "Tune or build it for the target cuda here, or export its source."
            )
    elif artifact.system != sys.platform or not can_run(artifact.program.needs):
        here = probe_cpu().isa
        raise Error(
            f"This kernel needs {isa} on {artifact.system}, and this machine offers {here} on "
            f"{sys.platform}. Tune or build it for the target cpu:{here} there, or export its source."
        )


@functools.cache
def load_caller(code: bytes) -> ctypes.PyDLL:
    caller = _load(code, ctypes.PyDLL)
    caller.ms_function.argtypes = [ctypes.py_object, ctypes.c_int]
    caller.ms_function.restype = ctypes.py_object
    caller.ms_evict.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    caller.ms_evict.restype = None
    return caller


def _load(code: bytes, loader: type[_Loader]) -> _Loader:
    try:
        # dlopen answers a name that it has seen with the old library, so no name is used twice.
        with tempfile.NamedTemporaryFile(prefix=f"ray-msched-{next(_serial)}-", suffix=".so") as file:
            file.write(code)
            file.flush()
            return loader(file.name)
    except OSError as error:
        raise (NotAKernel if "undefined symbol" in str(error) else LoadError)(
            f"Cannot load a compiled kernel: {error}. It needs a TMPDIR that allows execution and, if it "
            "is parallel, its compiler's OpenMP library (apt install libgomp1, or libomp5 for clang)."
        ) from None


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name, None), ctypes.c_void_p).value or 0  # type: ignore[arg-type]
