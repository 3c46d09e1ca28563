"""ATen's operators that only move elements: views, joins, padding and gathers.

Each function takes the importer and the node, and then the operator's own arguments.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node

from ray_msched import ir
from ray_msched.ir import Expr
from ray_msched.ir.functions import all_of
from ray_msched.ir.promotion import as_expr
from ray_msched.operators.layers.view import View
from ray_msched.pytorch.importer import Importer, dtype_of, name_of, order_of, rank_of
from ray_msched.pytorch.symbols import Unsupported, bounds_of, formula_of
from ray_msched.pytorch.weights import is_worth_panels, panels

RESHAPES = ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze")
_SPLITS = ("split", "split_with_sizes", "unbind", "unsafe_split", "unsafe_split_with_sizes")


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return name_of(node.all_input_nodes[0]) in _SPLITS
    return bool(name_of(node) and node.target.is_view) or name_of(node) in RESHAPES + _SPLITS  # type: ignore[union-attr]


def source_of(view: Node) -> Node:
    source = view.all_input_nodes[0]
    return source.all_input_nodes[0] if view.target is operator.getitem else source


def reshaped(importer: Importer, node: Node, source: Node, *_: Any) -> View:
    laid, shape = importer.stored(source), importer.shape(node)
    if laid.order != tuple(range(len(laid.order))):
        laid = importer.compute(laid.shape, tuple(range(len(laid.order))), lambda *i: laid[i], "in_order")
    importer.tensors.append(ir.reshape(laid.tensor, shape))
    return View(importer.tensors[-1], tuple(range(len(shape))))


def _moved(importer: Importer, node: Node, source: Node, place: Callable[..., Sequence[Any]]) -> View:
    """`place` takes a position in the result as a list, and gives the one in the source."""
    x, shape = importer.stored(source), importer.shape(node)
    order = x.order if len(shape) == len(x.order) else order_of(node)
    exact = View(x.tensor, x.order, broadcasts=False)
    return importer.compute(
        shape, order, lambda *i: exact[place(list(i))], name_of(node).strip("_") or "part"
    )


def _with(position: list[Any], dim: int, index: Any) -> list[Any]:
    return [index if axis == dim % len(position) else each for axis, each in enumerate(position)]


def is_from_end(given: Any, importer: Importer) -> bool:
    if not isinstance(given, Node):
        return bool(given and given < 0)
    low, high = bounds_of(formula_of(given.meta["val"]), importer.scope.ranges)
    if low < 0 <= high:
        raise Unsupported("its start may be of either sign")
    return high < 0


def _start(importer: Importer, source: Node, dim: int, given: Any) -> Any:
    extent, start = importer.stored(source).shape[dim], importer.number(0 if given is None else given)
    if not is_from_end(given, importer):
        return start
    return max(start + extent, 0) if isinstance(start + extent, int) else start + extent


def sliced(
    importer: Importer,
    node: Node,
    source: Node,
    dim: int = 0,
    start: Any = None,
    _end: Any = None,
    step: int = 1,
) -> View:
    importer.shape(source), importer.shape(node)  # so that the start can be told in their sizes
    first = _start(importer, source, dim, start)
    return _moved(importer, node, source, lambda i: _with(i, dim, i[dim] * step + first))


def selected(importer: Importer, node: Node, source: Node, dim: int, index: Any) -> View:
    dim, place = dim % rank_of(source), _start(importer, source, dim, index)
    return _moved(importer, node, source, lambda i: [*i[:dim], place, *i[dim:]])


def part(importer: Importer, node: Node, split: Node, number: int) -> View:
    """One result of a split."""
    source, *arguments = split.args
    assert isinstance(source, Node)
    dim: Any = [*arguments[name_of(split) != "unbind" :], split.kwargs.get("dim", 0)][0]
    if name_of(split) == "unbind":
        return selected(importer, node, source, dim, number)
    importer.stored(source)
    start = sum(importer.sizes.extent(each.shape[dim]) for each in split.meta["val"][:number])
    return _moved(importer, node, source, lambda i: _with(i, dim, i[dim] + start))


def permuted(importer: Importer, node: Node, source: Node, dims: Sequence[int]) -> View:
    return importer.stored(source).transposed([dim % len(dims) for dim in dims])


def transposed(importer: Importer, node: Node, source: Node, first: int = 0, second: int = -1) -> View:
    dims = list(range(rank_of(source)))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return permuted(importer, node, source, dims)


def expanded(importer: Importer, node: Node, source: Node, *_: Any, **__: Any) -> View:
    x = importer.stored(source)
    return importer.compute(importer.shape(node), order_of(node), lambda *i: x[i], "expanded")


def broadcast(importer: Importer, node: Node, source: Node, _shape: Any, dims: Sequence[int]) -> View:
    x = importer.stored(source)
    return importer.compute(
        importer.shape(node), order_of(node), lambda *i: x[[i[dim] for dim in dims]], "expanded"
    )


def flipped(importer: Importer, node: Node, source: Node, dims: Sequence[int]) -> View:
    shape = importer.shape(source)
    chosen = {dim % max(len(shape), 1) for dim in dims}
    return _moved(
        importer,
        node,
        source,
        lambda i: [shape[a] - 1 - each if a in chosen else each for a, each in enumerate(i)],
    )


def rolled(
    importer: Importer, node: Node, source: Node, shifts: Sequence[int], dims: Sequence[int] = ()
) -> View:
    shape = importer.shape(source)
    if not dims or not all(isinstance(each, int) for each in (*shifts, *(shape[dim] for dim in dims))):
        raise Unsupported("this form of it is not imported")

    def place(i: list[Any]) -> list[Any]:
        for shift, dim in zip(shifts, dims, strict=True):
            i = _with(i, dim, (i[dim] - shift) % shape[dim])
        return i

    return _moved(importer, node, source, place)


def unfolded(importer: Importer, node: Node, source: Node, dim: int, _size: int, step: int) -> View:
    if not rank_of(source):
        raise Unsupported("this form of it is not imported")
    return _moved(importer, node, source, lambda i: _with(i[:-1], dim, i[:-1][dim] * step + i[-1]))


def diagonal(
    importer: Importer, node: Node, source: Node, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> View:
    starts = {dim1 % rank_of(source): max(-offset, 0), dim2 % rank_of(source): max(offset, 0)}

    def place(i: list[Any]) -> list[Any]:
        others = iter(i)
        return [i[-1] + starts[axis] if axis in starts else next(others) for axis in range(len(i) + 1)]

    return _moved(importer, node, source, place)


def joined(importer: Importer, node: Node, sources: Sequence[Node], dim: int = 0) -> View:
    parts = [
        importer.stored(each)
        for each in sources
        if not any(type(n) is int and not n for n in each.meta["val"].shape)
    ]
    starts = [sum(each.shape[dim] for each in parts[:number]) for number in range(len(parts) + 1)]

    def element(*i: Expr) -> Expr:
        value = None
        for each, start, end in reversed(list(zip(parts, starts, starts[1:], strict=False))):
            own = each[_with(list(i), dim, i[dim] - start)].astype(dtype_of(node))
            value = own if value is None else ir.where(i[dim] < end, own, value)
        assert value is not None
        return value

    widest = max(parts, key=lambda each: each.tensor.capacity[each.order.index(dim % len(each.order))])
    return importer.compute(_with(list(widest.shape), dim, starts[-1]), widest.order, element, "cat")


def padded(importer: Importer, node: Node, source: Node, pad: Sequence[Any], value: Any = 0) -> View:
    x = importer.stored(source)
    amounts = [*map(importer.number, pad), *[0] * (2 * len(x.shape) - len(pad))]
    before, after = amounts[-2::-2], amounts[::-2]
    if any(isinstance(each, Expr) for each in amounts):
        raise Unsupported("this padding is not imported")

    def element(*i: Expr) -> Expr:
        places = [axis - amount if amount != 0 else axis for axis, amount in zip(i, before, strict=True)]
        tests = [place >= 0 for place, amount in zip(places, before, strict=True) if amount != 0]
        tests += [
            place < size for place, size, amount in zip(places, x.shape, after, strict=True) if amount != 0
        ]
        inside = View(x.tensor, x.order, broadcasts=False)[places]
        return ir.where(all_of(tests), inside, as_expr(value).astype(inside.dtype)) if tests else inside

    return importer.compute(
        [sum(each) for each in zip(x.shape, before, after, strict=True)], x.order, element, "padded"
    )


def embedding(importer: Importer, node: Node, table: Node, rows: Node, *_: Any, **__: Any) -> View:
    picks, count = importer.stored(rows), importer.shape(table)[0]
    if is_worth_panels(importer, table) and (
        len(table.users) > 1 or (importer.scope.weights and count >= 1000)
    ):
        column = panels(importer, table, transposed=True)  # as a product with the same table has it

        def element(*i: Expr) -> Expr:
            row = picks[i[:-1]].astype("int64")
            return column(i[-1], ir.where(row < count, row, -1))

        return importer.compute(importer.shape(node), order_of(node), element, "embedding")
    return _moved(importer, node, table, lambda i: [picks[i[:-1]], i[-1]])


def gathered(importer: Importer, node: Node, source: Node, dim: int, index: Node, **_: Any) -> View:
    picks = importer.stored(index)
    if not rank_of(source) or (name_of(node) == "gather" and not rank_of(index)):
        raise Unsupported("a gather from a scalar")
    is_whole = name_of(node) == "gather"
    return _moved(importer, node, source, lambda i: _with(i, dim, picks[i if is_whole else [i[dim]]]))


def indexed(importer: Importer, node: Node, source: Node, indices: Sequence[Node | None]) -> View:
    """NumPy's advanced indexing: the picks' axes stay in place if they are adjacent, else go first."""
    picks = {dim: importer.stored(each) for dim, each in enumerate(indices) if each is not None}
    if any(each.tensor.dtype in ("bool", "uint8") for each in picks.values()):
        raise Unsupported("indexing by a mask gives a shape that depends on data")
    shape, count = importer.stored(source).shape, max(len(each.order) for each in picks.values())
    first = min(picks) if max(picks) - min(picks) < len(picks) else 0

    def place(i: list[Expr]) -> list[Expr]:
        own, rest = i[first : first + count], iter(i[:first] + i[first + count :])
        rows = {dim: each[own].astype("int64") for dim, each in picks.items()}
        return [
            ir.where(rows[d] < 0, rows[d] + size, rows[d]) if d in rows else next(rest)
            for d, size in enumerate(shape)
        ]

    return _moved(importer, node, source, place)


VIEWS: dict[str, Callable[..., View]] = {
    **dict.fromkeys(RESHAPES, reshaped),
    **dict.fromkeys(
        ("alias", "detach", "lift_fresh", "lift_fresh_copy"), lambda importer, _, x: importer.stored(x)
    ),
    **dict.fromkeys(("t", "transpose"), transposed),
    "permute": permuted,
    "slice": sliced,
    "select": selected,
    "expand": expanded,
    "unfold": unfolded,
    "diagonal": diagonal,
    "prims.broadcast_in_dim.default": broadcast,
}
MOVES: dict[str, Callable[..., View]] = {
    "cat": joined,
    "flip": flipped,
    "roll": rolled,
    "constant_pad_nd": padded,
    "embedding": embedding,
    **dict.fromkeys(("gather", "index_select"), gathered),
    **dict.fromkeys(("index", "_unsafe_index"), indexed),
}
