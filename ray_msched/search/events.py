"""Brings the results of work done elsewhere back to the driver's thread."""

from __future__ import annotations

import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

Handler = Callable[[Future[Any]], None]


class Events:
    def __init__(self) -> None:
        self._done: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        self._handlers: dict[Future[Any], Handler] = {}

    def when_done(self, future: Future[Any], handler: Handler) -> None:
        self._handlers[future] = handler
        future.add_done_callback(self._done.put)

    def forget(self, future: Future[Any]) -> None:
        self._handlers.pop(future, None)

    def handle(self, timeout: float) -> None:
        """Wait up to `timeout` for something to finish, then handle all that has."""
        try:
            finished = [self._done.get(timeout=timeout)]
        except queue.Empty:
            return
        finished += [self._done.get() for _ in range(self._done.qsize())]
        for future in finished:
            if handler := self._handlers.pop(future, None):
                handler(future)
