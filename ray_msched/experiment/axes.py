"""The values that each key of an experiment file takes. A key with several is an axis of the grid."""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ray_msched.errors import Error
from ray_msched.experiment.source import Source, listed
from ray_msched.target.resolve import check_target
from ray_msched.tuning.options import Options, whole_number, written_type
from ray_msched.tuning.parts import make_part, make_parts

_METHODS = {"space": [], "builder": ["build"], "runner": ["run"]}
_MOST_SEEDS = 100_000


@dataclass(frozen=True)
class Choice:
    """A part, with one value for each of its options."""

    name: str
    options: dict[str, Any]

    def __str__(self) -> str:
        options = ",".join(f"{key}={value}" for key, value in sorted(self.options.items()))
        return f"{self.name}({options})" if options else self.name

    @property
    def spec(self) -> Any:
        return {"name": self.name, **self.options} if self.options else self.name


class Value(NamedTuple):
    """One value of one option: ready for use, as plain data, and as it stands in a label if it is varied."""

    made: Any
    written: Any
    label: str | None


def read_seeds(given: Any) -> list[int]:
    seeds = []
    for each in listed(given, "seeds"):
        if not isinstance(each, str):
            seeds.append(whole_number("seeds", each, 0))
        elif (ends := re.fullmatch(r"\s*([0-9]+)\s*\.\.\s*([0-9]+)\s*", each)) and 0 <= int(ends[2]) - int(
            ends[1]
        ) < _MOST_SEEDS:
            seeds += range(int(ends[1]), whole_number("seeds", int(ends[2]), 0) + 1)
        else:
            raise Error(f'seeds must be whole numbers, or a rising range such as "0..29", not {each!r}.')
    return seeds


def choices(
    source: Source, key: str, entry: Any, find: Callable[[str], Any] | None = None
) -> Iterator[Choice]:
    """A name, or a table of a name and options, each of which may be a list.

    `find` gives the part's class.
    """
    options = dict(entry) if isinstance(entry, dict) else {"name": entry}
    name = options.pop("name", None)
    if not isinstance(name, str):
        raise Error(f'{entry!r} has no name. Write a name as text in quotes, or {{ name = "...", ... }}.')
    if find:
        with source.at(key, name):
            parameters = inspect.signature(find(name)).parameters
        if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            source.require_known(options, [each for each in parameters if each != "seed"], key, name)
    for values in itertools.product(*(listed(value, option) for option, value in options.items())):
        yield Choice(name, dict(zip(options, values, strict=True)))


def option_values(source: Source, key: str, given: Any) -> list[Value]:
    """For one of the tuning options."""
    if written_type(key) == list[str]:
        is_axis = isinstance(given, list) and any(isinstance(each, list) for each in given)
        values = [
            each for entries in (given if is_axis else [given]) for each in _lists(source, key, entries)
        ]
    else:
        is_axis = isinstance(given, list)
        values = [each for entry in listed(given, key) for each in _singles(source, key, entry)]
    is_axis = is_axis or len(values) > 1
    return [each._replace(label=f"{key}={each.label}" if is_axis else None) for each in values]


def _singles(source: Source, key: str, entry: Any) -> Iterator[Value]:
    if key in _METHODS:
        for choice in choices(source, key, entry):
            made = None if choice.name == "default" else make_part(choice.spec, key, _METHODS[key])
            yield Value(made, choice.spec, str(choice))
        return
    if key == "threads":
        check_target(None, entry)
    elif written_type(key) is bool and not isinstance(entry, bool):
        raise Error(f"{key} is true or false, not {entry!r}.")
    replace(Options(), **{key: entry})
    yield Value(entry, entry, str(entry).lower())


def _lists(source: Source, key: str, entries: Any) -> Iterator[Value]:
    entries = entries if isinstance(entries, list) else [entries]
    for chosen in itertools.product(*(list(choices(source, key, entry)) for entry in entries)):
        parts = []
        for choice in chosen:
            made = make_parts([choice.spec], key[:-1])
            # The user's own are made now, in the file's folder. What the others mean depends on the target.
            parts += made if made and ":" in choice.name else [choice.spec]
        yield Value(parts, [each.spec for each in chosen], "+".join(map(str, chosen)) or "none")
