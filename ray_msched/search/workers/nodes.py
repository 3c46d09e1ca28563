"""The machines that build and time, and which targets each can serve."""

from __future__ import annotations

import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ray_msched.errors import Error
from ray_msched.runtime.toolchain.compiler import Compiler, find_compiler, find_nvrtc
from ray_msched.search.workers.gpus import list_gpus
from ray_msched.target import Gpu, Target, available_cpus, probe_cpu, probe_gpus
from ray_msched.target.isa import instruction_set


@dataclass(frozen=True)
class Node:
    """A machine that builds and times; or one of its GPUs, which only times, with the machine as `host`."""

    id: str
    name: str
    target: Target
    slots: int
    """How many builds it runs at once."""
    compiler_problem: str | None = None
    compiler: str | None = None
    gpus: tuple[str, ...] = ()
    """As nvidia-smi lists them. `devices` are those that tuning can use, and `gpu_problem` says why none."""
    devices: tuple[Gpu, ...] = ()
    gpu_problem: str | None = None
    nvrtc: str | None = None
    host: str | None = None
    gpu_slots: int = 0
    """How many GPUs Ray hands out here, usable or not."""

    @classmethod
    def here(cls, id: str = "local", name: str | None = None, slots: int | None = None) -> Node:
        target = probe_cpu()
        compiler, problem = _version_of(lambda: find_compiler(target))
        try:
            devices, gpu_problem = probe_gpus(), None
        except Error as error:
            devices, gpu_problem = (), str(error)
        name, slots, nvrtc = (
            name or socket.gethostname(),
            slots or available_cpus(),
            _version_of(find_nvrtc)[0],
        )
        return cls(id, name, target, slots, problem, compiler, list_gpus(), devices, gpu_problem, nvrtc)

    def gpu_nodes(self, *, one_of_each: bool) -> list[Node]:
        """A node for each GPU that can time while the others do, or for the first of each model."""
        firsts = {gpu.target.key: gpu for gpu in reversed(self.devices)}.values()
        return [
            Node(f"{self.id}/{gpu.uuid}", self.name, gpu.target, 0, devices=(gpu,), host=self.id)
            for gpu in self.devices
            if gpu in firsts or not one_of_each
        ]

    def can_build(self, target: Target) -> bool:
        if target.kind == "cuda":
            return self.nvrtc is not None
        return self.compiler_problem is None and self.target.architecture == target.architecture

    def can_time(self, target: Target) -> bool:
        own = self.target
        if "cuda" in (own.kind, target.kind):
            return own.key == target.key
        has_instructions = instruction_set(own.isa).includes(instruction_set(target.isa))
        return own.model == target.model and has_instructions and own.threads >= target.threads


def timing_nodes(nodes: Sequence[Node], target: Target) -> list[Node]:
    """The nodes whose own target this is or, if there are none, the same processors with more to give."""
    exact = [node for node in nodes if node.target.key == target.key]
    return exact or [node for node in nodes if node.can_time(target)]


def _version_of(find: Callable[[], Compiler]) -> tuple[str | None, str | None]:
    """A compiler's version, or else why there is none."""
    try:
        return find().version, None
    except Error as error:
        return None, str(error)
