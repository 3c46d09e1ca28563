"""How one tensor is evaluated: which array dimension stands for each axis, and in blocks of what size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import count, product
from math import prod

from ray_msched.ir.domain import IterDomain
from ray_msched.ir.dtypes import HALF_FLOATS, is_float
from ray_msched.ir.expr import POSITIONS, Axis, Const, Expr, Op, Reduce, is_op, post_order, rebuilt
from ray_msched.ir.products import in_float32, multiplied_out
from ray_msched.ir.promotion import COMPARISONS
from ray_msched.ir.reference.contraction import Contraction, as_contraction
from ray_msched.ir.tensor import Tensor
from ray_msched.ir.walk import free_domains

BLOCK_ELEMENTS = 1 << 18  # in any one array
LIVE_ELEMENTS = 1 << 24  # in those of all nodes together


class Plan:
    def __init__(self, tensor: Tensor) -> None:
        self.domains, self.body = _prepared(tensor)
        self.steps = [tensor.axes[tensor.previous.axis].domain] if tensor.previous else []
        self.free = free_domains(self.body)
        reductions = [node for node in self.free if isinstance(node, Reduce)]
        self.contractions: dict[Expr, Contraction] = {
            node: found for node in reductions if (found := as_contraction(node, self.free))
        }
        scopes = [[*self.free[node], *(axis.domain for axis in node.axes)] for node in reductions]
        self.dim = _dimensions([self.domains, *scopes])
        self.ndim = max(self.dim.values(), default=0) + 1
        self.narrow, self.may_fuse = _rounding_roles(list(self.free))
        self.block = self._block_lengths()

    def take_term_by_term(self, node: Expr) -> None:
        del self.contractions[node]
        self.block = self._block_lengths()

    def blocks(self, domains: Sequence[IterDomain]) -> Iterator[dict[IterDomain, range]]:
        pieces = [
            [range(d.extent)[start : start + self.block[d]] for start in range(0, d.extent, self.block[d])]
            for d in domains
        ]
        return (dict(zip(domains, block, strict=True)) for block in product(*pieces))

    def _footprints(self) -> list[frozenset[IterDomain]]:
        """The axes that each array of an evaluation spans."""
        found, needed = [frozenset(self.domains)], {self.body}
        for node in reversed(self.free):
            if node not in needed:
                continue
            found.append(self.free[node])
            sides = [[factor.expr for factor in side] for side in self.contractions.get(node, ())] or [
                list(node.args)
            ]
            for side in sides:
                needed.update(side)
                if isinstance(node, Reduce):
                    found.append(frozenset(a.domain for a in node.axes).union(*(self.free[e] for e in side)))
        return found

    def _block_lengths(self) -> dict[IterDomain, int]:
        footprints = self._footprints()
        budget = max(min(BLOCK_ELEMENTS, LIVE_ELEMENTS // len(footprints)), 1 << 8)
        block = {domain: max(domain.extent, 1) for domain in self.dim}
        block |= dict.fromkeys(self.steps, 1)
        whole = {
            node.axes[0].domain for node in self.free if isinstance(node, Reduce) and node.op in POSITIONS
        }
        for footprint in sorted(dict.fromkeys(footprints), key=lambda f: -prod(d.extent for d in f)):
            while prod(block[domain] for domain in footprint) > max(
                budget, prod(block[d] for d in footprint & whole)
            ):
                longest = max(footprint - whole, key=lambda domain: (block[domain], -self.dim[domain]))
                block[longest] = -(-block[longest] // 2)
        return block


def _prepared(tensor: Tensor) -> tuple[list[IterDomain], Expr]:
    """The body with its implicit arithmetic written out, and the domains of its elements in order.

    An axis that is divided into groups becomes two, so that a grouped convolution is a batch of products.
    """
    assert tensor.body is not None
    nodes = post_order(tensor.body)
    groups: dict[Expr, tuple[Axis, Axis]] = {}
    for node in nodes:
        if (
            is_op(node, "floordiv")
            and isinstance(axis := node.args[0], Axis)
            and not (axis.domain.is_reduction or tensor.previous)
        ):
            size = int(node.args[1].value) if isinstance(node.args[1], Const) else 0
            if 1 < size < axis.extent and axis.extent % size == 0 and axis not in groups:
                groups[axis] = Axis(IterDomain(axis.extent // size)), Axis(IterDomain(size))
    done: dict[Expr, Expr] = {}
    for node in nodes:
        new = multiplied_out(rebuilt(node, [done[arg] for arg in node.args]))
        if node in groups:
            new = groups[node][0] * groups[node][1].extent + groups[node][1]
        elif is_op(node, "floordiv", "mod") and node.args[0] in groups and isinstance(node.args[1], Const):
            group, member = groups[node.args[0]]
            if node.args[1].value == member.extent:
                new = member if is_op(node, "mod") else group
        elif isinstance(new, Reduce) and new.dtype in HALF_FLOATS:
            new = new.with_args([in_float32(new.source)]).astype(new.dtype)
        done[node] = new
    return [part.domain for axis in tensor.axes for part in groups.get(axis, [axis])], done[tensor.body]


def _dimensions(scopes: Sequence[Sequence[IterDomain]]) -> dict[IterDomain, int]:
    """Number the domains so that those in one scope differ; reductions side by side share dimensions."""
    neighbours: defaultdict[IterDomain, set[IterDomain]] = defaultdict(set)
    for scope in scopes:
        for domain in scope:
            neighbours[domain].update(scope)
    dim: dict[IterDomain, int] = {}
    for domain, others in neighbours.items():
        taken = {dim[other] for other in others if other in dim}
        dim[domain] = next(n for n in count() if n not in taken)
    return dim


def _rounding_roles(nodes: Sequence[Expr]) -> tuple[Collection[Expr], Collection[Expr]]:
    """The nodes whose last bit can decide a jump, and those that a kernel may add without rounding them."""
    narrow: set[Expr] = set()
    may_fuse = {nodes[-1]}
    for node in reversed(nodes):
        jumps = is_op(node, "floor", "round", "floordiv", "mod", *COMPARISONS) or (
            isinstance(node, Op) and node.op == "cast" and not is_float(node.dtype)
        )
        jumps |= isinstance(node, Reduce) and node.op in POSITIONS
        if jumps or node in narrow:
            narrow.update(node.args)
        if not jumps and not is_op(node, "mul", "div", "maximum", "minimum", "abs", "sqrt"):
            may_fuse.update(node.args)
    return narrow, may_fuse
