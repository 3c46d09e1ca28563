"""Keeps a node's timings in one worker, whichever worker Ray gives each timing task to.

Otherwise every worker would in time start a measuring process and compute the reference again. The first
worker to time becomes the node's timer, and the others pass their calls to it over a local socket. A
node runs one such call at a time, so there is no race to be first. Each GPU has a timer of its own.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

import ray


class Timer:
    """Serves calls on a thread until it is closed."""

    def __init__(self, run: str, device: str) -> None:
        self._path, self._secret = _socket_path(run, device), run.encode()
        Path(self._path).unlink(missing_ok=True)  # left by a timer that was killed
        self._listener = Listener(self._path, authkey=self._secret)
        self._is_open = True
        self._anchor = ray.put(None)  # a cluster ends its idle workers, but not one that owns an object
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self) -> None:
        self._is_open = False
        del self._anchor
        with suppress(OSError, EOFError):
            Client(self._path).close()  # wakes the thread

    def _serve(self) -> None:
        with self._listener:
            while self._is_open:
                with suppress(OSError, EOFError, AuthenticationError), self._listener.accept() as connection:
                    _answer(connection)


def ask_timer(run: str, device: str, call: Callable[[], Any]) -> tuple[Any] | None:
    """The call's result, or None if this node has no living timer."""
    try:
        with Client(_socket_path(run, device), authkey=run.encode()) as connection:
            connection.send_bytes(ray.cloudpickle.dumps(call))  # Ray's own, for its object references
            result, error = connection.recv()
    except (OSError, EOFError):
        return None
    if error is not None:
        raise error
    return (result,)


def _answer(connection: Connection) -> None:
    request = connection.recv_bytes()
    reply: tuple[Any, Exception | None]
    try:
        reply = pickle.loads(request)(), None
    except Exception as error:
        reply = None, error
    connection.send_bytes(ray.cloudpickle.dumps(reply))


def _socket_path(run: str, device: str) -> str:
    name = hashlib.sha256(f"{run} {device} {ray.get_runtime_context().get_node_id()}".encode()).hexdigest()[
        :16
    ]
    folder = os.environ.get("RAY_TMPDIR", "/tmp")  # Ray has seen to it that this is short
    return f"{folder}/ray-msched-{name}.sock"
