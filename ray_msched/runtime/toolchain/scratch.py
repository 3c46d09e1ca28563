"""Temporary folders that a later run clears away, should their process be killed."""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SHORT_PARENT = "/tmp"  # for a folder of sockets, whose paths are limited to 107 bytes

_PREFIX = "msched-"
_MARK = ".locked-while-in-use"


@contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[str]:
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as folder,
        _locked(folder, fcntl.LOCK_SH),
    ):
        Path(folder, _MARK).touch()  # only now, so that no folder is taken for abandoned before it is locked
        yield folder


def clear_abandoned() -> None:
    for parent in {tempfile.gettempdir(), SHORT_PARENT}:
        with suppress(OSError):
            for folder in Path(parent).glob(f"{_PREFIX}*"):
                with suppress(OSError):  # it is in use, or not one of ours
                    if (folder / _MARK).stat().st_uid == os.getuid():
                        with _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                            shutil.rmtree(folder)


@contextmanager
def _locked(folder: str | Path, mode: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)
