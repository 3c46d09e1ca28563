"""An experiment's TOML, and errors that point into it."""

from __future__ import annotations

import copy
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from cost_models import CostModelError
from ray_msched.errors import Error


class PlacedError(Error):
    """Already names its file and line."""


class Source:
    def __init__(self, path: Path) -> None:
        self.path = path
        text = read_text(path)
        try:
            self.table: dict[str, Any] = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise Error(
                f"{path} is not valid TOML: {error}.\nFix: correct that, and save as UTF-8."
            ) from None
        self._lines = [line.partition("#")[0] for line in text.split("\n")]
        self._prefixes: dict[str, tuple[str, ...]] = {}

    def within(self, *words: str, keys: Iterable[str]) -> Source:
        """The same file, where errors at one of `keys` are sought after `words`."""
        inner = copy.copy(self)
        inner._prefixes = dict.fromkeys(keys, words)
        return inner

    @contextmanager
    def at(self, *words: str) -> Iterator[None]:
        """Errors inside name the line of the last of `words`, each sought from the one before."""
        try:
            yield
        except PlacedError:
            raise
        except (Error, CostModelError) as error:
            raise PlacedError(f"{self.path}{self._place(words)}: {error}") from error

    def require_known(self, keys: Iterable[str], valid: Collection[str], *within: str) -> None:
        for key in keys:
            if key not in valid:
                with self.at(*within, key):
                    raise Error(unknown("key", key, valid))

    def _place(self, words: tuple[str, ...]) -> str:
        found, prefix = None, self._prefixes.get(words[0], ()) if words else ()
        for depth, word in enumerate(prefix + words):
            name = re.escape(word)
            as_key = rf"""(^|[\s{{,\[.])["']?{name}["']?\s*[=\].]"""
            top_level = rf"""^[\s\[]*["']?{name}["']?\s*[=\].]"""
            pattern = re.compile(f"""{as_key}|["']{name}["']""" if depth else top_level)
            later = range(found or 0, len(self._lines))
            found = next((number for number in later if pattern.search(self._lines[number])), found)
        return "" if found is None else f", line {found + 1}"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}.\nFix: check the path.") from None


def unknown(what: str, word: str, valid: Collection[str]) -> str:
    nearest = get_close_matches(word.lower(), valid, n=1, cutoff=0)
    if not nearest:
        return f"unknown {what} {word!r}. None is taken here."
    return f"unknown {what} {word!r}. The nearest valid one is {nearest[0]!r}; all are: {', '.join(valid)}."


def listed(value: Any, key: str) -> list[Any]:
    """One value stands for a list of one."""
    if value == []:
        raise Error(f"{key} is an empty list. Give at least one value, or leave it out.")
    return value if isinstance(value, list) else [value]
