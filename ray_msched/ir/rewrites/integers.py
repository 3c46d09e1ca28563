"""Integers at the width that their values need. That is exact."""

from __future__ import annotations

from ray_msched.ir.dag import ComputeDAG
from ray_msched.ir.dtypes import is_float, is_integer, itemsize
from ray_msched.ir.expr import Expr, Op, Read, Reduce, is_op, post_order, substitute, transformed
from ray_msched.ir.promotion import COMPARISONS, cast
from ray_msched.ir.rewrites.ranges import Ranges
from ray_msched.ir.rewrites.stages import (
    axes_of,
    has_gathers,
    read_at,
    replacing_stages,
    tabulated,
    with_body,
)
from ray_msched.ir.tensor import Tensor
from ray_msched.ir.walk import depends_on_data

# Their results depend on the values alone, wherever those fit the type.
_NARROWABLE = (
    "add",
    "sub",
    "mul",
    "neg",
    "abs",
    "maximum",
    "minimum",
    "and",
    "shr",
    "shl",
    "floordiv",
    "mod",
    "where",
    *COMPARISONS,
)


class NarrowIntegers:
    """Arithmetic that was widened more than its values need, as bytes often are to int32, gets more lanes."""

    is_proven = always_pays = True

    def apply(self, dag: ComputeDAG) -> list[ComputeDAG]:
        ranges = Ranges()
        return replacing_stages(dag, lambda stage: _narrowed(stage, ranges))


def _narrowed(stage: Tensor, ranges: Ranges) -> Tensor | None:
    assert stage.body is not None
    if has_gathers(stage.body) or not depends_on_data(stage.body):
        return None
    # A narrow tensor is read through a stage that widens it again, which is where its readers look.
    body = transformed(stage.body, _through_widening)
    if (needed := _widest(_in_types(body, ranges, 2))) >= _widest(body):
        return None
    narrow = with_body(stage, _in_types(body, ranges, needed))
    if narrow.dtype == stage.dtype:
        return narrow
    return tabulated(
        f"{stage.name}_widened", axes_of(stage), cast(read_at(narrow, axes_of(stage)), stage.dtype)
    )


def _through_widening(node: Expr) -> Expr | None:
    if (
        isinstance(node, Read)
        and (body := node.tensor.body) is not None
        and is_op(body, "cast")
        and isinstance(body.args[0], Read)
    ):
        return substitute(
            body, {axis.domain: arg for axis, arg in zip(node.tensor.axes, node.args, strict=True)}
        )
    return None


def _on_data(body: Expr) -> list[Expr]:
    """The nodes that have a value in each lane: not the indices, nor tests of them."""
    nodes, found = post_order(body), {body}
    for node in reversed(nodes):
        if node in found and not isinstance(node, Read) and depends_on_data(node):
            found.update(node.args)
    return [node for node in nodes if node in found]


def _widest(body: Expr) -> int:
    return max(
        4 if is_float(node.dtype) and itemsize(node.dtype) < 4 else itemsize(node.dtype)
        for node in _on_data(body)
    )


def _in_types(body: Expr, ranges: Ranges, least_bytes: int) -> Expr:
    """Each integer operation in the first type, of at least that size, that holds it and its operands."""
    types = [each for each in ("int16", "uint16", "int32") if itemsize(each) >= least_bytes]
    done: dict[Expr, Expr] = {}
    for node in _on_data(body):
        numbers = [each for each in (node, *node.args) if is_integer(each.dtype)]
        fitting = (
            t
            for t in types
            if numbers
            and itemsize(t) < itemsize(numbers[-1].dtype)
            and all(ranges.fits(each, t) for each in numbers)
        )
        if isinstance(node, Read) or not depends_on_data(node):
            narrow = next(
                (
                    t
                    for t in types
                    if is_integer(node.dtype)
                    and not isinstance(node, Read)
                    and itemsize(t) < itemsize(node.dtype)
                    and ranges.fits(node, t)
                ),
                None,
            )
            done[node] = cast(node, narrow) if narrow else node
        elif is_op(node, "cast"):
            source = done[node.args[0]]
            keeps_value = (
                is_integer(source.dtype) and is_integer(node.dtype) and ranges.fits(node.args[0], node.dtype)
            )
            done[node] = (
                source
                if keeps_value and itemsize(source.dtype) < itemsize(node.dtype)
                else cast(source, node.dtype)
            )
        else:
            is_narrowable = isinstance(node, Reduce) or is_op(node, *_NARROWABLE)
            dtype = next(fitting, None) if is_narrowable else None
            args = [
                cast(done[arg], dtype if dtype and is_integer(arg.dtype) else arg.dtype) for arg in node.args
            ]
            done[node] = (
                Op(node.op, args, dtype)
                if isinstance(node, Op) and dtype and is_integer(node.dtype)
                else node.with_args(args)
            )
    return done[body]
