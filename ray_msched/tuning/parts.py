"""From what a user passes for a part (a name, `module:Class`, a class or an object) to the part."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from ray_msched.errors import Error
from ray_msched.tuning.options import Part

DEFAULT = "default"

_T = TypeVar("_T")


def make_part(
    spec: Part[_T], what: str, methods: Sequence[str], named: Mapping[str, type] | None = None
) -> _T:
    """`methods` are those that the part must have."""
    part: Any = find_part(spec, what, named or {}) if isinstance(spec, str) else spec
    if isinstance(part, type):
        try:
            part = part()
        except Exception as error:
            raise Error(
                f"The {what} {part.__name__} could not be made: {type(error).__name__}: {error}\n"
                "Fix: let its constructor need no arguments, or pass an instance."
            ) from error
    if missing := [method for method in methods if not callable(getattr(part, method, None))]:
        raise Error(f"{spec!r} is not a {what}. Give it the method {' and '.join(missing)}.")
    return part


def make_parts(
    specs: Sequence[Part[_T]] | None, what: str, defaults: Callable[[], Sequence[_T]] = list
) -> list[_T] | None:
    """A list of parts that have `apply`. The word "default" stands for the default ones."""
    if specs is None:
        return None
    if not isinstance(specs, list | tuple):
        raise Error(f"{what}s must be a list, not {specs!r}. Write {what}s=[...].")
    parts: list[_T] = []
    for spec in specs:
        parts += (
            defaults() if isinstance(spec, str) and spec == DEFAULT else [make_part(spec, what, ["apply"])]
        )
    return parts


def find_part(spec: str, what: str, named: Mapping[str, type]) -> Any:
    if spec in named:
        return named[spec]
    if ":" not in spec:
        choices = f"one of {', '.join(named)}, or " if named else ""
        raise Error(f"Unknown {what} {spec!r}. Name {choices}your own as module:Class.")
    try:
        return pkgutil.resolve_name(spec)
    except Exception as error:
        raise Error(
            f"The {what} {spec!r} could not be imported: {type(error).__name__}: {error}\n"
            "Fix: put its module in this folder or on PYTHONPATH, and write it as module:Class, with no .py."
        ) from error
