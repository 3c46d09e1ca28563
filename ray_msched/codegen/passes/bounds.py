"""A test on a loop's own counter becomes the loop's bounds."""

from __future__ import annotations

from dataclasses import replace

from ray_msched.codegen.statements import Block, For, If, Statement, guarded, rebuilt
from ray_msched.codegen.values import Conditions, negated
from ray_msched.ir.index import ZERO
from ray_msched.schedule.state import LoopKind
from ray_msched.target import Target


def tighten_bounds(block: Block, target: Target) -> Block:
    return rebuilt(block, _tightened)


def _tightened(statement: Statement) -> Block:
    if not isinstance(statement, For) or statement.kind is not LoopKind.SERIAL or len(statement.body) != 1:
        return (statement,)
    (branch,) = statement.body
    if not isinstance(branch, If):
        return (statement,)
    strides = [condition.stride(statement.loop) for condition in branch.conditions]
    if not branch.otherwise:
        if not any(strides):
            return (statement,)
        return _restricted(statement, branch.conditions, branch.body)
    if len(strides) > 1 or not strides[0]:
        return (statement,)
    halves = [
        _restricted(statement, branch.conditions, branch.body),
        _restricted(statement, (negated(branch.conditions[0]),), branch.otherwise),
    ]
    if strides[0] > 0:
        halves.reverse()  # iterations keep their order
    return halves[0] + halves[1]


def _restricted(loop: For, conditions: Conditions, body: Block) -> Block:
    starts, stops, left = loop.starts, loop.stops, []
    for condition in conditions:
        stride = condition.stride(loop.loop)
        if not stride:
            left.append(condition)
            continue
        rest = condition.substitute({loop.loop: ZERO})
        if stride > 0:
            starts += (-(rest // stride),)
        else:
            stops += (rest // -stride + 1,)
    return _tightened(replace(loop, body=guarded(tuple(left), body), starts=starts, stops=stops))
