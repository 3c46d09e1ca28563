"""Writing an export or a report without harming what is already there."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ray_msched.errors import Error


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block has succeeded."""
    path = Path(path).expanduser()
    if os.path.exists(path) and not os.path.isfile(path):
        raise Error(f"{path} is not a regular file.\nFix: name a file to write.")
    if _is_database(path):
        raise Error(f"{path} is a database, which writing there would destroy.\nFix: name another file.")
    final = path.resolve()
    partial = final.with_name(f".{final.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(final)
    except OSError as error:
        raise Error(
            f"Cannot write {path}: {error.strerror or error}.\n"
            "Fix: name a file in a folder that exists, can be written and has room."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _is_database(path: Path) -> bool:
    # Asked of SQLite: opening and closing the file any other way would drop this process's locks on it.
    try:
        with closing(
            sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable=1", uri=True)
        ) as connection:
            return connection.execute("PRAGMA page_count").fetchone()[0] > 0
    except sqlite3.Error as error:
        return error.sqlite_errorcode == sqlite3.SQLITE_CORRUPT
