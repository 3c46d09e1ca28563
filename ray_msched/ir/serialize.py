"""A computation as JSON, and back. Its structure is kept apart from its labels, so that it can be hashed.

Each computed tensor is a list of nodes, children first: its own axes, and last its body.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ray_msched.errors import Error
from ray_msched.ir.affine import as_index
from ray_msched.ir.domain import IterDomain, SizeDomain
from ray_msched.ir.dtypes import dtype_name, is_float, round_scalar
from ray_msched.ir.expr import INTERNAL, POSITIONS, Axis, Const, Expr, Op, Read, Reduce, SizeValue, post_order
from ray_msched.ir.functions import check_reduction
from ray_msched.ir.index import Index
from ray_msched.ir.promotion import BINARY, UNARY, apply
from ray_msched.ir.sizes import Extent, decode_extent, encode_extent, expr_of, size
from ray_msched.ir.tensor import Previous, Tensor, as_shape, define, label, placeholder
from ray_msched.ir.walk import depths, reads

VERSION = 2  # adds sizes, scans, argmax, argmin and tolerances. What has none of them is still written as 1.
_ARITY = dict.fromkeys((*UNARY, "cast"), 1) | dict.fromkeys(BINARY, 2) | {"where": 3} | INTERNAL


def encode(
    tensors: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sequence[SizeDomain] = ()
) -> tuple[dict[str, Any], list[list[str]]]:
    """The structure, and for each tensor its name followed by those of its axes. Last come the sizes'."""
    number = {tensor: n for n, tensor in enumerate(tensors)}
    number |= {tensor.previous: n for n, tensor in enumerate(tensors) if tensor.previous}
    entries: list[dict[str, Any]] = []
    labels = []
    for tensor in tensors:
        if tensor.body is None:
            shape = [encode_extent(each, sizes) for each in tensor.shape]
            entries.append({"shape": shape, "dtype": tensor.dtype, "constant": tensor.constant})
            labels.append([tensor.name])
            continue
        nodes = post_order(tensor.body)
        bound = [axis for node in nodes if isinstance(node, Reduce) for axis in node.axes]
        position = {node: n for n, node in enumerate(dict.fromkeys([*tensor.axes, *bound, *nodes]))}
        rows = [_encode_node(node, position, number, sizes) for node in position]
        entries.append({"rank": tensor.ndim, "nodes": rows, "body": position[tensor.body]})
        entries[-1] |= {"scan": [tensor.previous.axis, tensor.dtype]} if tensor.previous else {}
        labels.append([tensor.name, *(node.name for node in position if isinstance(node, Axis))])
    structure: dict[str, Any] = {"tensors": entries, "outputs": [number[output] for output in outputs]}
    if sizes:
        structure["sizes"] = [[each.low, each.high, list(each.typical)] for each in sizes]
        labels.append([each.name for each in sizes])
    return structure, labels


def version_of(structure: dict[str, Any]) -> int:
    kinds = {row[0] for entry in structure["tensors"] for row in entry.get("nodes", ())}
    is_new = (
        "tolerance" in structure
        or "sizes" in structure
        or any("scan" in entry for entry in structure["tensors"])
    )
    return VERSION if is_new or not kinds.isdisjoint((*INTERNAL, *POSITIONS)) else 1


def _encode_node(
    node: Expr, position: dict[Expr, int], number: dict[Tensor, int], sizes: Sequence[SizeDomain]
) -> list[Any]:
    args = [position[arg] for arg in node.args]
    if isinstance(node, Axis):
        return ["axis", encode_extent(node.extent, sizes)]
    if isinstance(node, SizeValue):
        return ["size", sizes.index(node.domain)]
    if isinstance(node, Const):  # as text, since JSON has no NaN and its readers round large integers
        return ["const", node.dtype, repr(node.value if is_float(node.dtype) else int(node.value))]
    if isinstance(node, Read):
        return ["read", number[node.tensor], args]
    if isinstance(node, Reduce):
        return [node.op, args[0], [position[axis] for axis in node.axes]]
    assert isinstance(node, Op)
    return [node.op, node.dtype, args]


def decode(
    structure: Any, labels: Any, sizes: Sequence[Extent] | None = None
) -> tuple[list[Tensor], list[Tensor]]:
    """The inputs and the outputs. Malformed data raises Error or one of Python's own exceptions.

    `sizes` take the places of the stored ones.
    """
    if "sizes" in structure:
        *labels, names = labels
        sizes = sizes or [size(name, *bounds) for name, bounds in zip(names, structure["sizes"], strict=True)]
    tensors: list[Tensor] = []
    for entry, (name, *axis_names) in zip(structure["tensors"], labels, strict=True):
        if "nodes" in entry:
            tensors.append(_decode_tensor(entry, label(name, "compute"), axis_names, tensors, sizes or ()))
        else:
            shape = [decode_extent(each, sizes or ()) for each in entry["shape"]]
            tensors.append(placeholder(shape, entry["dtype"], name, constant=entry["constant"]))
    return [tensor for tensor in tensors if tensor.body is None], _pick(tensors, structure["outputs"])


def _decode_tensor(
    entry: Any, name: str, axis_names: list[str], tensors: list[Tensor], sizes: Sequence[Extent]
) -> Tensor:
    nodes: list[Expr] = []
    axes: list[Axis] = []
    previous = None
    if "scan" in entry:
        shape = as_shape([decode_extent(extent, sizes) for _, extent in entry["nodes"][: entry["rank"]]])
        previous = Previous(
            name, shape, dtype_name(entry["scan"][1]), *_pick(range(len(shape)), entry["scan"][:1])
        )
        tensors = [*tensors, previous]
    for row in entry["nodes"]:
        if row[0] == "axis":
            (extent,) = as_shape([decode_extent(row[1], sizes)])
            axes.append(
                Axis(IterDomain(extent, label(axis_names[len(axes)], "i"), len(axes) >= entry["rank"]))
            )
            nodes.append(axes[-1])
        elif row[0] == "size":
            nodes.append(expr_of(*_pick(sizes, row[1:])))
        else:
            nodes.append(_decode_node(row, nodes, tensors))
    (body,) = _pick(nodes, [entry["body"]])
    bound_at: dict[Axis, int] = {}
    for node, depth in depths(body).items():
        if isinstance(node, Reduce) and any(bound_at.setdefault(axis, depth) != depth for axis in node.axes):
            raise Error("two different reductions bind one axis")
    for read in (read for read in reads(body) if previous and read.tensor is previous):
        assert previous is not None
        if (
            as_index(read.args[previous.axis]) != Index.of(axes[previous.axis].domain) - 1
            or body.dtype != previous.dtype
        ):
            raise Error("a scan reads itself elsewhere than one step back")
    return define(name, _pick(axes, range(entry["rank"])), body, previous)


def _decode_node(row: Any, nodes: list[Expr], tensors: list[Tensor]) -> Expr:
    kind, first, second = row
    if kind == "const":
        dtype = dtype_name(first)
        return Const(round_scalar(float(second) if is_float(dtype) else int(second), dtype), dtype)
    args = _pick(nodes, second)
    if kind == "read":
        return _pick(tensors, [first])[0][args]
    if kind in ("sum", "max", "min", *POSITIONS) and args:
        check_reduction(kind, args)
        return Reduce(kind, _pick(nodes, [first])[0], args)
    if len(args) != _ARITY[kind]:
        raise Error(f"{kind} has {len(args)} operands")
    if kind == "cast" or kind in INTERNAL:
        return Op(kind, args, dtype_name(first))
    node = apply(kind, *args)
    if node.dtype != first:
        raise Error(f"{kind} gives {node.dtype}, not {first}")
    return node


def _pick(items: Sequence[Any], positions: Any) -> list[Any]:
    if not all(type(position) is int and 0 <= position < len(items) for position in positions):
        raise Error(f"{positions} refers to something that is not defined before it")
    return [items[position] for position in positions]
