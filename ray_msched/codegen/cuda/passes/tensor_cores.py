"""A tensorized loop becomes loads of matrix fragments and warp-wide multiplications.

In mma.m16n8k16, lane `4 g + q` holds the results in rows `g + 8 h` and columns `2 q + c`. It supplies the
left factor's rows `g + 8 h` and the right factor's column `g`, at the steps `2 q + e + 8 s`. All of h, c, e
and s are 0 or 1. A loop that later steps have bent out of this shape stays as it is, which computes the same.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd, prod

from ray_msched.codegen.cuda.grid import Grid
from ray_msched.codegen.cuda.passes.guards import is_inside
from ray_msched.codegen.facts import Facts
from ray_msched.codegen.rewriter import Rewriter
from ray_msched.codegen.statements import (
    Allocate,
    Block,
    For,
    If,
    Intrinsic,
    Statement,
    Store,
    Together,
    guarded,
)
from ray_msched.codegen.values import (
    Apply,
    Buffer,
    Conditions,
    IndexValue,
    Literal,
    Load,
    Node,
    Value,
    ValueBuilder,
    conditions_in,
    loads_in,
    mapped,
)
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.dtypes import HALF_FLOATS
from ray_msched.ir.extremes import least_over
from ray_msched.ir.index import ZERO, Index, flatten
from ray_msched.schedule.primitives.binding import MMA_LANES, MMA_RESULTS
from ray_msched.schedule.state import LoopKind, Scope

_ROW = 8  # elements in a row of one of ldmatrix's matrices


def use_tensor_cores(block: Block, grid: Grid) -> Block:
    return _replaced(block, (), grid) if grid.target.has_tensor_cores else block


def _replaced(block: Block, threads: tuple[IterDomain, ...], grid: Grid) -> Block:
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, Store | Intrinsic):
            result.append(statement)
            continue
        inner = () if isinstance(statement, Together) else threads
        if isinstance(statement, For):
            if statement.kind is LoopKind.TENSORIZED and (product := _match(statement, threads, grid)):
                result += product.lowered()
                continue
            inner += (statement.loop,) * (statement.kind is LoopKind.THREAD)
        result.append(replace(statement, body=_replaced(statement.body, inner, grid)))
    return tuple(result)


@dataclass(frozen=True)
class _Product:
    step: IterDomain
    g: IterDomain
    q: IterDomain
    h: IterDomain
    c: IterDomain
    tiles: list[IterDomain]
    """The unrolled loops over whole fragments."""
    total: Load
    left: Value
    right: Value
    conditions: Conditions
    """Where they fail, a step adds nothing. They are the same for all lanes."""

    def lowered(self) -> Block:
        varying = {self.step, *self.tiles}
        outer = tuple(each for each in self.conditions if varying.isdisjoint(each.domains))
        inner = tuple(each for each in self.conditions if each not in outer)
        (left, fill_left), (right, fill_right) = (self._fragment(side, inner) for side in (True, False))
        results = (
            Load(self.total.buffer, self.total.index.substitute({self.h: Index.of(h), self.c: Index.of(c)}))
            for h in range(2)
            for c in range(2)
        )
        multiply = _unrolled(self.tiles, (Intrinsic(f"mma_{left.dtype}", (), (*results, left, right)),))
        return guarded(outer, (Allocate((left.buffer, right.buffer), fill_left + fill_right + multiply),))

    def _fragment(self, is_left: bool, conditions: Conditions) -> tuple[Load, Block]:
        """Where a lane keeps its part of one factor, and what puts it there."""
        value, size = (self.left, 8) if is_left else (self.right, 4)
        used = _domains(value).union(*(each.domains for each in conditions))
        loops = [loop for loop in self.tiles if loop in used]
        shape = [loop.extent for loop in loops]
        buffer = Buffer("fragment", value[-1].dtype, prod(shape) * size, Scope.REGISTER)
        place = Load(buffer, flatten([Index.of(loop) for loop in loops], shape) * size)
        fill = self._by_elements(place, value, is_left, conditions)
        whole = Facts().undecided(least_over(each, [self.step, *loops]) for each in conditions)
        matrices = self._by_matrices(place, value, is_left)
        if matrices is None or whole is None:
            return place, _unrolled(loops, fill)
        return place, guarded(whole, _unrolled(loops, (matrices,)), _unrolled(loops, fill))

    def _by_elements(self, place: Load, value: Value, is_left: bool, conditions: Conditions) -> Block:
        s, e, g = IterDomain(2), IterDomain(2), Index.of(self.g)
        moves = {self.step: Index.of(s) * 8 + Index.of(self.q) * 2 + Index.of(e)}
        if not is_left:
            moves |= {self.q: g // 2, self.c: g % 2}
        loops = [s, self.h, e] if is_left else [s, e]
        index = place.index + flatten([Index.of(loop) for loop in loops], [2] * len(loops))
        store = guarded(
            conditions,
            (Store(place.buffer, index, mapped(value, _kept_inside)),),
            (Store(place.buffer, index, (Literal(0.0, place.dtype),)),),
        )
        return _unrolled(loops, Rewriter().block(store, Facts(), moves))

    def _by_matrices(self, place: Load, value: Value, is_left: bool) -> Intrinsic | None:
        """ldmatrix, for which each lane gives the address of a row of 8 in shared memory."""
        load = value[-1]
        if not isinstance(load, Load) or load.buffer.scope is not Scope.SHARED:
            return None
        if load.conditions or not is_inside(load):
            return None
        lane, stride = Index.of(self.g) * 4 + Index.of(self.q), load.index.stride
        row, second = lane % _ROW, lane // _ROW % 2
        steps = (lane // 16 if is_left else second) * _ROW
        is_transposed = stride(self.step) != 1
        across, steps = (ZERO, steps + row) if is_transposed else (row, steps)
        if is_left:
            moves, is_contiguous = {self.g: across, self.h: second}, stride(self.g) == 1
        else:
            moves = {self.q: across // 2, self.c: across % 2}
            is_contiguous = (stride(self.q), stride(self.c)) == (2, 1)
        start = load.index.substitute(moves | {self.step: steps})
        if (is_transposed and not is_contiguous) or gcd(start.constant, *start.terms.values()) % _ROW:
            return None
        name = f"load_{4 if is_left else 2}_matrices{'_transposed' * is_transposed}"
        return Intrinsic(name, (), (place, Load(load.buffer, start)))


def _match(loop: For, threads: tuple[IterDomain, ...], grid: Grid) -> _Product | None:
    tiles: list[IterDomain] = []
    conditions: list[Index] = []
    body = loop.body
    while len(body) == 1 and isinstance(inner := body[0], For | If):
        if isinstance(inner, For) and inner.kind is LoopKind.UNROLLED and not inner.loop.is_reduction:
            tiles.append(inner.loop)
        elif isinstance(inner, If) and not inner.otherwise:
            conditions += (each for each in inner.conditions if each not in grid.edges)
        else:
            return None
        body = inner.body
    lanes = (*threads[-2:], *tiles[-2:])
    if len(body) != 1 or tuple(each.extent for each in lanes) != MMA_LANES + MMA_RESULTS:
        return None
    g, q, h, c = lanes
    if not isinstance(body[0], Store) or grid.digits[q] != Index.of(grid.thread) % 4:
        return None
    parts = _parts(body[0])
    if parts is None or any(not each.domains.isdisjoint(lanes) for each in conditions):
        return None
    total, *factors = parts
    for left, right in (factors, factors[::-1]):
        if _domains(left).isdisjoint((q, c)) and _domains(right).isdisjoint((g, h)):
            return _Product(loop.loop, g, q, h, c, tiles[:-2], total, left, right, tuple(conditions))
    return None


def _parts(store: Store) -> tuple[Load, Value, Value] | None:
    """The accumulator and the factors of `acc += float32(left) * float32(right)`."""
    value = store.value

    def operands(position: int, op: str) -> tuple[int, ...]:
        node = value[position]
        return node.args if isinstance(node, Apply) and (node.op, node.dtype) == (op, "float32") else ()

    terms = operands(-1, "add")
    if not terms or store.buffer.kind != "acc" or value[terms[0]] != Load(store.buffer, store.index):
        return None
    builder = ValueBuilder()
    builder.nodes = list(value)
    factors = [builder.finish(half) for cast in operands(terms[1], "mul") for half in operands(cast, "cast")]
    if len(factors) != 2 or {factor[-1].dtype for factor in factors} not in [{each} for each in HALF_FLOATS]:
        return None
    # A lane computes other lanes' factors, so it can use nothing that it keeps for itself.
    if any(load.args or load.buffer.scope is Scope.REGISTER for each in factors for load in loads_in(each)):
        return None
    return Load(store.buffer, store.index), factors[0], factors[1]


def _kept_inside(node: Node) -> Node:
    """Rows beyond an edge are multiplied too, and then dropped; only their loads need a test."""
    if not isinstance(node, Load):
        return node
    return replace(node, conditions=(*node.conditions, node.index, -node.index + (node.buffer.size - 1)))


def _domains(value: Value) -> frozenset[IterDomain]:
    indices = [node.index for node in value if isinstance(node, Load | IndexValue)]
    return frozenset().union(*(index.domains for index in (*indices, *conditions_in(value))))


def _unrolled(loops: Sequence[IterDomain], body: Block) -> Block:
    for loop in reversed(loops):
        body = (For(loop, LoopKind.UNROLLED, body),)
    return body
