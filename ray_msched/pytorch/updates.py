"""Writes to a part of a tensor, such as a key-value cache, made in place where nothing would notice."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import sympy
from torch.fx import Node

from ray_msched.ir.dtypes import itemsize
from ray_msched.pytorch.importer import dtype_of, example_of, name_of, order_of, rank_of
from ray_msched.pytorch.layers import UPDATES
from ray_msched.pytorch.moves import is_view, source_of
from ray_msched.pytorch.plan import Update
from ray_msched.pytorch.symbols import Formula, Unsupported, bounds_of, formula_of
from ray_msched.pytorch.wiring import Place, Wiring, elements_in


def wire_update(wiring: Wiring, node: Node, run_at: Mapping[Node, Node]) -> None:
    """`run_at` gives, for a node in a subgraph, the node in whose turn it runs."""
    base, source, dim, picks, start = _parts(node)
    shape, given = example_of(node).shape, list(example_of(source).shape)
    dim, is_selected = dim % len(shape), name_of(node) == "select_scatter"
    given = [*given[:dim], 1, *given[dim:]] if is_selected else [*[1] * (len(shape) - len(given)), *given]
    rows = formula_of(given[dim])
    if (
        dtype_of(source) != dtype_of(node)
        or elements_in(given) * formula_of(shape[dim]) != elements_in(shape) * rows
    ):
        raise Unsupported("an update that converts or broadcasts")
    if picks and (
        dtype_of(picks) != "int64" or rank_of(picks) != 1 or elements_in(example_of(picks).shape) != rows
    ):
        raise Unsupported("an update at other than one row of int64 positions")
    low, high = bounds_of(start, wiring.scope.ranges)
    if low < 0 <= high:
        raise Unsupported("its start may be of either sign")
    place = wiring.place(base)
    if (
        not place
        or place.address.memory.role not in ("state", "temporary")
        or _is_read_later(wiring, node, run_at)
    ):
        order = place.order if place else order_of(node)
        place = Place(wiring.copy(base, order), order)
    along, lacking = place.order.index(dim), len(shape) - rank_of(source)
    own = (
        [axis - (axis > dim) for axis in place.order if axis != dim]
        if is_selected
        else [axis - lacking for axis in place.order if axis >= lacking]
    )
    update = Update(
        place.address,
        wiring.address(source, tuple(own)),
        row_bytes=elements_in([shape[axis] for axis in place.order[along + 1 :]]) * itemsize(dtype_of(node)),
        blocks=elements_in([shape[axis] for axis in place.order[:along]]),
        rows=rows,
        length=formula_of(shape[dim]),
        start=start + formula_of(shape[dim]) * int(high < 0),
        picks=wiring.address(picks, (0,)) if picks else None,
    )
    is_there = (
        update.source.memory is place.address.memory
        and not picks
        and (update.blocks == 1 or rows == update.length)
    )
    if not (is_there and update.source.offset - place.address.offset == update.start * update.row_bytes):
        if update.source.memory is place.address.memory:
            update = update._replace(source=wiring.copy(source, tuple(own)))
        wiring.plan.steps.append(update)
    wiring.places[node] = place


def _parts(node: Node) -> tuple[Node, Node, int, Node | None, Formula]:
    """The tensor, the new rows, the axis, and their positions or else their start."""
    arguments: Any = node.args
    if name_of(node) == "index_copy":
        base, dim, picks, source = arguments
        return base, source, dim, picks, sympy.Integer(0)
    if name_of(node) == "index_put":
        base, indices, source, *accumulates = arguments
        if any(accumulates) or sum(each is not None for each in indices) != 1:
            raise Unsupported("an update that accumulates, or that picks along several axes")
        dim = next(dim for dim, each in enumerate(indices) if each is not None)
        return base, source, dim, indices[dim], sympy.Integer(0)
    defaults: Any = (None, None, 0, 0, None, 1)
    base, source, dim, start, _, step = arguments + defaults[len(arguments) :]
    if step != 1:
        raise Unsupported("an update with a step")
    start = formula_of(start.meta["val"] if isinstance(start, Node) else start or 0)
    extent = formula_of(example_of(base).shape[dim])
    return base, source, dim, None, max(start, -extent) if start.is_Integer and extent.is_Integer else start


def _is_read_later(wiring: Wiring, update: Node, run_at: Mapping[Node, Node]) -> bool:
    """Whether what the memory holds now is needed after the update, other than to be written back to."""
    root = update.all_input_nodes[0]
    while root not in wiring.places:
        root = source_of(root)
    return any(
        run_at.get(reader, reader) > update and not _writes_back(reader, update)
        for reader in _readers(root)
        if reader is not update
    )


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        if is_view(user):
            yield from _readers(user)
        elif name_of(user) != "sym_size" and not (
            name_of(user) in ("copy_", "copy") and user.args[1] is not node
        ):
            yield user


def _writes_back(scatter: Any, update: Node) -> bool:
    """Whether it puts the updated part back just where the part was taken from."""
    while name_of(scatter) in UPDATES[2:] and scatter is not update:
        inner = scatter.args[1]
        if name_of(inner) not in UPDATES:
            return False
        view = inner.args[0]
        if f"{name_of(view)}_scatter" != name_of(scatter) or view.args != (
            scatter.args[0],
            *scatter.args[2:],
        ):
            return False
        scatter = inner
    return scatter is update
