"""Keeps the HTTP requests of a Ray that we do not know from leaving this machine.

Its processes get a proxy that refuses every connection. That needs none of Ray's names or settings.
"""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

_ORIGINALS = "RAY_MSCHED_PROXIES"


@contextmanager
def dead_end() -> Iterator[dict[str, str]]:
    """Yields the variables for the nodes."""
    with socket.socket() as never_listening:
        never_listening.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{never_listening.getsockname()[1]}"
        variables = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "127.0.0.1,localhost,::1"}
        variables |= {name.upper(): value for name, value in variables.items()}
        yield variables | {_ORIGINALS: json.dumps({name: os.environ.get(name) for name in variables})}


def leave_dead_end() -> None:
    """In a worker, where a user's builder or runner may need the network."""
    for name, value in json.loads(os.environ.pop(_ORIGINALS, "{}")).items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value
