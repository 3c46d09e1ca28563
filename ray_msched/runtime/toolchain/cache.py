"""Compiled libraries on disk, shared between processes. A cache that cannot be written is only read."""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

LIMIT_BYTES = 256 << 20
_CHECKSUM_BYTES = 32


def cache_directory() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    chosen = os.path.expanduser(os.environ.get("RAY_MSCHED_CACHE") or home / "ray-msched")
    return Path(chosen).absolute() / "kernels-1"


def fetch(key: str) -> bytes | None:
    """The library stored under `key`, unless it is missing or damaged."""
    path = _path(key, ".bin")
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    checksum, library = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return library if hashlib.sha256(library).digest() == checksum else None


def store(key: str, library: bytes) -> None:
    _write(_path(key, ".bin"), hashlib.sha256(library).digest() + library)


def keep_source(key: str, source: str, suffix: str) -> Path | None:
    return _write(_path(key, suffix), source.encode())


def _path(key: str, suffix: str) -> Path:
    # Sixteen folders, each bounded alone, keep the listing that follows a write short.
    return cache_directory() / key[0] / (key + suffix)


def _write(path: Path, content: bytes) -> Path | None:
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)  # with the user's umask, so that others can read a warm cache
        partial.replace(path)
        _drop_least_recent(path.parent, LIMIT_BYTES // 16)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
        return None
    return path


def _drop_least_recent(folder: Path, limit: int) -> None:
    files = []
    for entry in list(os.scandir(folder)):
        with contextlib.suppress(FileNotFoundError):  # another process is trimming too
            files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        if total > limit:
            Path(path).unlink(missing_ok=True)
        total += size
