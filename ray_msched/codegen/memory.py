"""A place for every temporary buffer: the stack, the workspace, or the block of packed constants."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ray_msched.codegen.lower import Lowered, Nest
from ray_msched.codegen.program import ALIGNMENT
from ray_msched.codegen.values import Buffer
from ray_msched.errors import Error
from ray_msched.schedule.state import Scope

_STACK_BYTES = 8 << 10  # per nest: a service may give its threads as little as 32 KiB
_MAX_WORKSPACE_BYTES = 1 << 40


@dataclass
class MemoryPlan:
    """Offsets in bytes. The workspace holds the shared buffers, then one private part per thread."""

    packed: dict[Buffer, int] = field(default_factory=dict)
    shared: dict[Buffer, int] = field(default_factory=dict)
    private: dict[Buffer, int] = field(default_factory=dict)
    packed_bytes: int = 0
    shared_bytes: int = 0
    private_bytes: int = 0
    workspace_bytes: int = 0


def plan_memory(lowered: Lowered, threads: int, packed_before: int = 0) -> MemoryPlan:
    plan = plan_results(lowered.nests, lowered.arguments, packed_before)
    for nest in lowered.nests:
        _place_private(plan, nest)
    plan.workspace_bytes += threads * plan.private_bytes
    return _bounded(plan)


def plan_results(nests: Sequence[Nest], arguments: Sequence[Buffer], packed_before: int = 0) -> MemoryPlan:
    """Only the buffers that one nest leaves for another."""
    plan = MemoryPlan(packed_bytes=packed_before)
    nests = sorted(nests, key=lambda nest: not nest.is_constant)  # as they run
    last_use = {buffer: position for position, nest in enumerate(nests) for buffer in nest.shared_buffers}
    # A constant that only other constants are made from is dead once they are packed.
    kept = {buffer for nest in nests if not nest.is_constant for buffer in nest.shared_buffers}
    live: dict[Buffer, int] = {}
    for position, nest in enumerate(nests):
        if nest.is_constant and nest.result in kept:
            plan.packed[nest.result] = plan.packed_bytes
            plan.packed_bytes += _padded(nest.result)
        elif nest.result not in arguments:
            live = {buffer: offset for buffer, offset in live.items() if last_use.get(buffer, 0) >= position}
            offset = live[nest.result] = plan.shared[nest.result] = _first_gap(live, _padded(nest.result))
            plan.shared_bytes = max(plan.shared_bytes, offset + _padded(nest.result))
    plan.workspace_bytes = plan.shared_bytes
    return _bounded(plan)


def _bounded(plan: MemoryPlan) -> MemoryPlan:
    if plan.workspace_bytes + plan.packed_bytes > _MAX_WORKSPACE_BYTES:
        raise Error("this schedule needs over 1 TiB of temporaries. Inline them, or compute them in tiles.")
    return plan


def _place_private(plan: MemoryPlan, nest: Nest) -> None:
    stack = spilled = 0
    for buffer in sorted(nest.private_buffers, key=lambda buffer: buffer.bytes):
        if buffer.is_variable:
            continue
        if buffer.scope is not Scope.GLOBAL and stack + _padded(buffer) <= _STACK_BYTES:
            stack += _padded(buffer)
        else:
            plan.private[buffer] = spilled
            spilled += _padded(buffer)
    plan.private_bytes = max(plan.private_bytes, spilled)


def _first_gap(live: dict[Buffer, int], size: int) -> int:
    start = 0
    for buffer, offset in sorted(live.items(), key=lambda item: item[1]):
        if offset - start >= size:
            break
        start = offset + _padded(buffer)
    return start


def _padded(buffer: Buffer) -> int:
    return -(-buffer.bytes // ALIGNMENT) * ALIGNMENT
