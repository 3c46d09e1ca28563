"""What a node is asked before it gets any work."""

from __future__ import annotations

import pickle
from importlib import metadata

from ray_msched.errors import Error
from ray_msched.search.workers import Node


def versions() -> dict[str, str]:
    """What must agree for objects to travel and programs to match. Ray checks itself and Python."""
    return {"ray-msched": _version("ray-msched"), "numpy": _version("numpy").partition(".")[0]}


def probe(id: str, name: str, slots: int, expected: dict[str, str], packed_parts: list[bytes]) -> Node:
    for package, version in versions().items():
        if version != expected.get(package):
            raise Error(f"It has {package} {version}, and the driver {expected.get(package)}. Match them.")
    try:
        for packed in packed_parts:
            pickle.loads(packed)
    except Exception as error:
        raise Error(f"It cannot load your code: {error}. Install what that needs on it.") from None
    return Node.here(id, name, slots)


def _version(package: str) -> str:
    return next((found.version for found in metadata.distributions(name=package)), "from a source tree")
