"""Putting back what importing and starting Ray changes in the caller's process."""

from __future__ import annotations

import faulthandler
import os
import resource
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def environment(changes: Mapping[str, str]) -> Iterator[None]:
    """Also undoes changes that are made inside."""
    before = dict(os.environ)
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})


@contextmanager
def handlers_kept() -> Iterator[None]:
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    excepthook, reports_faults = sys.excepthook, faulthandler.is_enabled()
    try:
        yield
    finally:
        sys.excepthook = excepthook
        if not reports_faults:
            faulthandler.disable()
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                if handler is not None:
                    signal.signal(number, handler)


@contextmanager
def process_kept() -> Iterator[None]:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        with handlers_kept():
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, files)
