"""From what a user passes for a part (a name, `module:Class`, a class or an object) to the part."""

from __future__ import annotations

import importlib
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
    """`methods` are those that the part must have. A dict holds its `name` and its constructor's options."""
    options = dict(spec) if isinstance(spec, dict) else {"name": spec}
    name = options.pop("name", None)
    part: Any = find_part(name, what, named or {}) if isinstance(name, str) else name
    if isinstance(part, type):
        try:
            part = part(**options)
        except Exception as error:
            fix = (
                "check its options"
                if options
                else "let its constructor need no arguments, or pass an instance"
            )
            raise Error(
                f"The {what} {part.__name__} could not be made: {type(error).__name__}: {error}\nFix: {fix}."
            ) from error
    elif options:
        raise Error(f"The {what} {name!r} is not a class, so it takes no options.")
    if missing := [method for method in methods if not callable(getattr(part, method, None))]:
        raise Error(f"{spec!r} is not a {what}. Give it the method {' and '.join(missing)}.")
    return part


def make_parts(
    specs: Sequence[Part[_T]] | None, what: str, defaults: Callable[[], Sequence[_T]] = list
) -> list[_T] | None:
    """A list of parts that have `apply`. The word "default" stands for the default ones.

    A built-in part's name replaces an earlier part of that class, and with a minus sign removes it.
    """
    if specs is None:
        return None
    if not isinstance(specs, list | tuple):
        raise Error(f"{what}s must be a list, not {specs!r}. Write {what}s=[...].")
    parts: list[_T] = []
    named = _built_in(what)
    for spec in specs:
        name = spec.get("name") if isinstance(spec, dict) else spec
        name = name if isinstance(name, str) else ""
        if name == DEFAULT:
            parts += defaults()
        elif name.startswith("-"):
            unwanted = find_part(name[1:], what, named)
            parts = [part for part in parts if type(part) is not unwanted]
        else:
            made: _T = make_part(spec, what, ["apply"], named)
            same = [place for place, part in enumerate(parts) if type(part) is named.get(name)]
            parts[slice(same[0], same[0] + 1) if same else slice(len(parts), None)] = [made]
    return parts


def _built_in(what: str) -> dict[str, type]:
    if what not in ("rule", "mutator", "postproc", "rewrite"):
        return {}
    module = getattr(importlib.import_module("ray_msched.space"), f"{what}s")
    return {
        name: found
        for name in module.__all__
        if name != "Rewrite" and isinstance(found := getattr(module, name), type)
    }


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
