"""Between expressions and the index algebra: which integers are quasi-affine in the axes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import gcd

from ray_msched.ir.domain import IterDomain, SizeDomain
from ray_msched.ir.dtypes import fits, is_integer
from ray_msched.ir.expr import Axis, Const, Expr, Op, SizeValue, is_op, post_order
from ray_msched.ir.index import ZERO, Division, Index, Piecewise, piecewise
from ray_msched.ir.pieces import Pieces, chosen, line, summed

_MAX_DIVISIONS = 64  # the algebra recurses through divisions, without sharing
_MAX_MAGNITUDE = 2**60  # leaves room to subtract two indices in int64
_MAX_PIECES = 7
_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}

IndexOf = Callable[[Expr], Index | None]


def as_index(expr: Expr) -> Index | None:
    """An integer expression over the axes' domains; None unless it is quasi-affine and never wraps."""
    if isinstance(expr, Axis):
        return Index.of(expr.domain)
    return affine_forms(post_order(expr)).get(expr)


def affine_forms(nodes: Iterable[Expr]) -> dict[Expr, Index]:
    """`as_index` of each node that has one, in one pass. Children come before their parents."""
    forms: dict[Expr, Index] = {}
    for node in nodes:
        is_where = is_op(node, "where")
        if not is_integer(node.dtype) or not all(arg in forms for arg in node.args[is_where:]):
            continue
        args = [forms[arg] for arg in node.args[is_where:]]
        index = _picked(as_conditions(node.args[0], forms.get), *args) if is_where else _translate(node, args)
        if index is None or _division_count(index) > _MAX_DIVISIONS:
            continue
        if all(fits(end, node.dtype) and abs(end) <= _MAX_MAGNITUDE for end in index.bounds()):
            forms[node] = index
    return forms


def as_conditions(expr: Expr, index_of: IndexOf = as_index) -> tuple[Index, ...] | None:
    """Indices that are all `>= 0` exactly where a bool expression holds; None if there are no such."""
    conditions: dict[Index, None] = {}
    for condition in _conjuncts(expr, index_of):
        if condition is None:
            return None
        conditions[condition] = None
    return tuple(conditions)


def implied_conditions(expr: Expr) -> Iterator[Index]:
    """Indices that are all `>= 0` wherever a bool expression holds, and perhaps elsewhere too."""
    return (condition for condition in _conjuncts(expr, as_index) if condition is not None)


def from_index(index: Index, axes: Mapping[IterDomain, Expr]) -> Expr:
    """An index as an int64 expression, given one for each of its domains."""
    total: Expr | None = None
    for atom, coefficient in index.terms.items():
        if isinstance(atom, IterDomain):
            term = SizeValue(atom) if isinstance(atom, SizeDomain) else axes[atom]
        elif isinstance(atom, Piecewise):
            operand = from_index(atom.operand, axes)
            term, *later = (operand * slope + offset for _, slope, offset in atom.pieces)
            for piece, value in zip(atom.pieces[1:], later, strict=True):
                term = Op("where", (operand >= piece.start, value, term), "int64")
        else:
            assert isinstance(atom, Division)  # only lowering makes strides
            dividend = from_index(atom.dividend, axes)
            term = dividend % atom.divisor if atom.remainder else dividend // atom.divisor
        term = term if coefficient == 1 else term * coefficient
        total = term if total is None else total + term
    if total is None:
        return Const(index.constant, "int64")
    return total + index.constant if index.constant else total


def _translate(node: Expr, args: list[Index]) -> Index | None:
    if isinstance(node, Const):
        return Index.of(int(node.value))
    if isinstance(node, Axis | SizeValue):
        return Index.of(node.domain)
    if not isinstance(node, Op):
        return None
    if node.op == "abs":
        return _picked(args, args[0], -args[0])
    if len(args) == 1:
        return {"cast": args[0], "neg": -args[0], "not": -args[0] - 1}.get(node.op)
    left, right = args
    if node.op in ("add", "sub"):
        return Index.combine([(left, 1), (right, 1 if node.op == "add" else -1)])
    if node.op in ("maximum", "minimum"):
        return _picked([left - right if node.op == "maximum" else right - left], left, right)
    if node.op in ("mul", "and") and right.terms:
        left, right = right, left
    return None if right.terms else _with_constant(node.op, left, right.constant)


def _picked(conditions: Sequence[Index] | None, yes: Index, no: Index) -> Index | None:
    """`yes` where all conditions hold and else `no`, if they are all functions of one index."""
    if conditions is None:
        return None
    indices = [*conditions, yes, no]
    bases = [atom.operand for index in indices for atom in index.terms if isinstance(atom, Piecewise)]
    for base in (*bases, *map(_primitive, indices)):
        functions = [found for index in indices if (found := _function_of(index, base))]
        if len(functions) == len(indices):
            *tests, result, otherwise = functions
            for test in tests:
                result = chosen(test, result, otherwise)
            index = piecewise(base, result)
            is_simple = all(len(a.pieces) <= _MAX_PIECES for a in index.terms if isinstance(a, Piecewise))
            return index if is_simple else None
    # A clamp to a size has arms that differ by a function of the test.
    if no.terms and (yes - no).sizes and (excess := _picked(conditions, yes - no, ZERO)):
        return no + excess
    return None


def _primitive(index: Index) -> Index:
    """Its terms without their common factor, the first one positive."""
    factor = gcd(*index.terms.values()) * (1 if next(iter(index.terms.values()), 1) > 0 else -1)
    return Index({atom: scale // factor for atom, scale in index.terms.items()})


def _function_of(index: Index, base: Index) -> Pieces | None:
    result, rest = line(0, index.constant), {}
    for atom, scale in index.terms.items():
        if isinstance(atom, Piecewise) and atom.operand == base:
            result = summed(result, atom.pieces, scale)
        else:
            rest[atom] = scale
    first, step = next(iter(base.terms.items()), (None, 1))
    slope = rest.get(first, 0) // step if first else 0
    return summed(result, line(slope, 0)) if Index(rest) == base * slope else None


def _with_constant(op: str, index: Index, constant: int) -> Index | None:
    if op == "mul":
        return index * constant
    if op == "floordiv" and constant:
        return index // constant if constant > 0 else -index // -constant
    if op == "mod" and constant:
        return index % constant if constant > 0 else -(-index % -constant)
    if op in ("shl", "shr") and 0 <= constant < 60:
        return index * 2**constant if op == "shl" else index // 2**constant
    if op == "and" and constant >= 0 and constant & (constant + 1) == 0:
        return index % (constant + 1)
    return None


def _division_count(index: Index) -> int:
    return sum(1 + _division_count(atom.operand) for atom in index.terms if not isinstance(atom, IterDomain))


def _conjuncts(expr: Expr, index_of: IndexOf) -> Iterator[Index | None]:
    """The parts of a conjunction, each as `index >= 0`, or None where it has no such form."""
    stack = [(expr, True)]
    seen = set()
    while stack:
        node, holds = stack.pop()
        if (id(node), holds) in seen:
            continue
        seen.add((id(node), holds))
        op = node.op if isinstance(node, Op) and node.dtype == "bool" else None
        if isinstance(node, Const):
            if bool(node.value) != holds:
                yield Index.of(-1)
        elif op == "not":
            stack.append((node.args[0], not holds))
        elif op == ("and" if holds else "or"):
            stack += [(arg, holds) for arg in reversed(node.args)]
        elif op == "where" and isinstance(node.args[2], Const) and bool(node.args[2].value) != holds:
            stack += [(node.args[1], holds), (node.args[0], True)]
        elif op == "cast":
            yield from _comparison("ne" if holds else "eq", index_of(node.args[0]), Index.of(0))
        elif op in _NEGATED:
            yield from _comparison(op if holds else _NEGATED[op], *map(index_of, node.args))
        else:
            yield None


def _comparison(op: str, left: Index | None, right: Index | None) -> list[Index | None]:
    if left is None or right is None:
        return [None]
    excess = left - right
    if op == "ne":
        low, high = excess.bounds()
        return [excess - 1 if low >= 0 else -excess - 1 if high <= 0 else None]
    if op == "eq":
        return [excess, -excess]
    return [{"lt": -excess - 1, "le": -excess, "gt": excess - 1, "ge": excess}[op]]
