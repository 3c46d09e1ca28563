"""Two rules about products that are part of an expression's meaning, for kernels and the reference alike."""

from __future__ import annotations

from ray_msched.ir.dtypes import HALF_FLOATS
from ray_msched.ir.expr import Const, Expr, Op, is_op
from ray_msched.ir.promotion import cast


def in_float32(term: Expr) -> Expr:
    """A half-precision reduction's term. Its outermost product is taken in float32, where it is exact."""
    if is_op(term, "where") and any(is_op(arm, "mul") for arm in term.args[1:]):
        return Op("where", [term.args[0], *map(_product_in_float32, term.args[1:])], "float32")
    return _product_in_float32(term)


def _product_in_float32(term: Expr) -> Expr:
    if is_op(term, "mul"):
        return Op("mul", [cast(factor, "float32") for factor in term.args], "float32")
    return cast(term, "float32")


def multiplied_out(node: Expr) -> Expr:
    """A square or a cube as a product, which is as accurate as `pow` and much faster."""
    if is_op(node, "pow") and isinstance(node.args[1], Const):
        base, exponent = node.args[0], node.args[1].value
        if exponent == 2:
            return base * base
        if exponent == 3 and node.dtype not in HALF_FLOATS:
            return base * base * base
    return node
