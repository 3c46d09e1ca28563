"""One lock for each device of a host: timing holds it alone, and other work shares it."""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import re
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ray_msched.errors import MachineFault
from ray_msched.target import Gpu

_open_files: weakref.WeakSet[io.FileIO] = weakref.WeakSet()
_this_thread = threading.local()


@dataclass(frozen=True)
class DeviceLock:
    """Two flock files, so that it dies with its holder and works between users and threads alike.

    Timers share the gate while they wait or work. Other work must have the gate alone for a moment on
    its way in, so it queues behind every waiting timer. A thread may nest what it already holds.
    """

    stem: Path

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        held = vars(_this_thread).get(str(self.stem))
        if held == "shared":
            raise RuntimeError("This thread shares the device lock, so it would wait for itself to time.")
        if held:
            yield
            return
        with self._take("gate", fcntl.LOCK_SH), self._take("lock", fcntl.LOCK_EX), self._noted("exclusive"):
            yield

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        if str(self.stem) in vars(_this_thread):
            yield
            return
        with self._take("gate", fcntl.LOCK_EX):
            lock = self._take("lock", fcntl.LOCK_SH)
        with lock, self._noted("shared"):
            yield

    @contextlib.contextmanager
    def _noted(self, mode: str) -> Iterator[None]:
        vars(_this_thread)[str(self.stem)] = mode
        try:
            yield
        finally:
            vars(_this_thread).pop(str(self.stem), None)

    def _take(self, suffix: str, mode: int) -> io.FileIO:
        """Closing the returned file releases it."""
        path = f"{self.stem}.{suffix}"
        try:
            # Not O_CREAT alone: Linux refuses that on another user's file in /tmp.
            with contextlib.suppress(FileExistsError), open(path, "xb") as created:
                os.fchmod(created.fileno(), 0o666)
            file = io.FileIO(path)
        except OSError as error:
            raise MachineFault(
                f"Cannot open the device lock {path}: {error.strerror}. "
                "Set RAY_MSCHED_LOCK_DIR to a local folder that every run on this host can write."
            ) from None
        _open_files.add(file)
        try:
            fcntl.flock(file, mode)
        except BaseException:
            file.close()
            raise
        return file


def device_lock(device: str = "cpu") -> DeviceLock:
    # Not the temporary directory: that differs between users, jobs and Ray sessions.
    folder = Path(os.environ.get("RAY_MSCHED_LOCK_DIR") or "/tmp").absolute()
    with contextlib.suppress(OSError):  # opening the lock reports it
        folder.mkdir(parents=True, exist_ok=True)
    return DeviceLock(folder / f"ray-msched-{re.sub(r'[^A-Za-z0-9]+', '-', device)}")


def timing_lock(gpu: Gpu | None) -> DeviceLock:
    """That of a GPU, or of the processor."""
    return device_lock(gpu.uuid) if gpu else device_lock()


def _forget_in_child() -> None:
    """A forked child must not keep its parent's lock alive."""
    vars(_this_thread).clear()
    for file in list(_open_files):
        file.close()


os.register_at_fork(after_in_child=_forget_in_child)
