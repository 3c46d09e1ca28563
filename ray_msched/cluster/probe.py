"""What a node is asked before it gets any work."""

from __future__ import annotations

import pickle
from dataclasses import replace
from importlib import metadata

from ray_msched.errors import Error
from ray_msched.search.workers.nodes import Node


def versions() -> dict[str, str]:
    """What must agree for objects to travel and programs to match. Ray checks itself and Python."""
    return {"ray-msched": _version("ray-msched"), "numpy": _version("numpy").partition(".")[0]}


def probe(
    id: str, name: str, slots: int, gpus: int, expected: dict[str, str], packed_parts: list[bytes]
) -> Node:
    for package, version in versions().items():
        if version != expected.get(package):
            raise Error(f"It has {package} {version}, and the driver {expected.get(package)}. Match them.")
    try:
        for packed in packed_parts:
            pickle.loads(packed)
    except Exception as error:
        raise Error(f"It cannot load your code: {error}. Install what that needs on it.") from None
    node = Node.here(id, name, slots)
    if node.devices and not gpus:
        return replace(node, devices=(), gpu_problem="Ray was started here with no GPUs. Give it --num-gpus.")
    return replace(node, devices=tuple(gpu for gpu in node.devices if gpu.ordinal < gpus), gpu_slots=gpus)


def _version(package: str) -> str:
    return next((found.version for found in metadata.distributions(name=package)), "from a source tree")
