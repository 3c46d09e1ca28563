"""Pickling users' objects so that they load on workers that lack the users' files."""

from __future__ import annotations

import io
import site
import sys
import sysconfig
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from ray_msched.errors import Error

_OURS = ("ray_msched", "cost_models", "__main__")  # cloudpickle already sends __main__ by value
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def pack(part: object) -> bytes:
    """Classes and functions of installed packages travel by name, and all others with their code."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    try:
        pickler.dump(part)
    except Exception as error:
        raise Error(
            f"A {type(part).__name__}, or something that it holds, cannot be sent to Ray's workers: {error}\n"
            "Fix: make locks, files and connections on first use, or tune with address='in-process'."
        ) from error
    finally:
        for module in pickler.registered:
            cloudpickle.unregister_pickle_by_value(module)
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.registered: list[ModuleType] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType | ModuleType):
            name = obj.__name__ if isinstance(obj, ModuleType) else obj.__module__
            if is_users_module(name) and name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self.registered.append(sys.modules[name])
        return super().reducer_override(obj)


def is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    package = name.partition(".")[0]
    if not file.endswith(".py") or package in _OURS or file.startswith(_INSTALLED):
        return False
    # Installed elsewhere, as by `pip install --target` or a cluster's module system.
    folder = Path(file).parents[name.count(".") + (Path(file).name == "__init__.py")]
    return not any(folder.glob("*.dist-info"))
