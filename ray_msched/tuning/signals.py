"""Ending a run on a signal: the first one unwinds it, and more do not interrupt its tidying up."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_USUAL_HANDLERS = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGHUP: signal.SIG_DFL,
}
_TIDYING_SECONDS = 10.0  # after which it may be stuck, and another signal counts


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """A signal that the caller handles or ignores, as under nohup, is left alone."""
    is_main = threading.current_thread() is threading.main_thread()
    ours = {n: usual for n, usual in _USUAL_HANDLERS.items() if is_main and signal.getsignal(n) == usual}
    deaf_until = 0.0

    def unwind(number: int, _: object) -> None:
        nonlocal deaf_until
        if time.monotonic() >= deaf_until:
            deaf_until = time.monotonic() + _TIDYING_SECONDS
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    for number in ours:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number, usual in ours.items():
            signal.signal(number, usual)
