"""What a scan wrote in its last step stays in a register, and is not read back from memory."""

from __future__ import annotations

from dataclasses import replace

from ray_msched.codegen.statements import Allocate, Block, For, Statement, Store, rebuilt
from ray_msched.codegen.values import Buffer, Load, loads_in, mapped
from ray_msched.ir.index import ZERO, Index
from ray_msched.schedule.state import LoopKind, Scope
from ray_msched.target import Target


def keep_carries(block: Block, target: Target) -> Block:
    def change(loop: Statement) -> Block:
        is_short = isinstance(loop, For) and len(loop.body) <= target.vector_registers // 2
        return _carried(loop) if isinstance(loop, For) and is_short else (loop,)

    return rebuilt(block, change)


def _carried(loop: For) -> Block:
    stores = [each for each in loop.body if isinstance(each, Store)]
    if loop.kind is not LoopKind.SERIAL or len(stores) < len(loop.body):
        return (loop,)
    variables, opening, steps = [], [], []
    for store in stores:
        last = Load(store.buffer, store.index.substitute({loop.loop: Index.of(loop.loop) - 1}))
        if last.index == store.index or last not in loads_in(store.value):
            return (loop,)
        lanes = store.lanes
        if lanes and any(loop.loop in limit.domains for limit in lanes.limits):
            return (loop,)
        variables.append(
            Buffer("carry", store.buffer.dtype, lanes.width if lanes else 1, Scope.REGISTER, True)
        )
        carry = Load(variables[-1], Index({lanes.lane: 1}) if lanes else ZERO)
        kept = Store(
            carry.buffer,
            carry.index,
            (replace(last, index=last.index.substitute({loop.loop: ZERO})),),
            None,
            lanes,
        )
        opening.append(kept)
        value = mapped(store.value, lambda node, last=last, carry=carry: carry if node == last else node)  # type: ignore[misc]
        steps += [replace(kept, value=value), replace(store, value=(carry,))]
    return (Allocate(tuple(variables), (*opening, replace(loop, body=tuple(steps)))),) if steps else (loop,)
