"""ATen's products, norms, reductions and attention, as expressions.

Each function takes the importer and the node, and then the operator's own arguments.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any

import sympy
import torch
from torch.fx import Node

from ray_msched import ir
from ray_msched.ir import Axis, Expr
from ray_msched.ir.dtypes import HALF_FLOATS, is_float
from ray_msched.ir.expr import POSITIONS
from ray_msched.operators.layers import rows
from ray_msched.operators.layers.view import View
from ray_msched.pytorch.importer import Importer, dtype_of, name_of, order_of, rank_of
from ray_msched.pytorch.moves import is_view
from ray_msched.pytorch.symbols import Unsupported
from ray_msched.pytorch.weights import is_worth_panels, panels

Sizes = Sequence[int]
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
UPDATES = ("index_copy", "index_put", "slice_scatter", "select_scatter")

_REDUCTIONS: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(("sum", "mean", "var"), ir.sum),
    **dict.fromkeys(("amax", "any"), ir.max),
    **dict.fromkeys(("amin", "all"), ir.min),
    "argmax": ir.argmax,
    "argmin": ir.argmin,
}
_HIDDEN = -1e30  # a mask below this leaves a key no weight at all
_TYPICALLY_FILLED = 256


def product(importer: Importer, node: Node, left: Node, right: Node) -> View:
    """mm and bmm. A weight is stored with its outputs innermost, however the model keeps it."""
    plain = tuple(range(rank_of(node)))
    a, shape = importer.read(left), importer.shape(node)
    if is_worth_panels(importer, right):
        b = importer.compute(importer.shape(right), plain, panels(importer, right), "weights")
    else:
        b = importer.read(right, plain if right in importer.constants else None)
    k = ir.reduce_axis(a.shape[-1], "k")
    return importer.compute(
        shape, plain, lambda *i: ir.sum(a[*i[:-1], k] * b[*i[:-2], k, i[-1]], k), "product"
    )


def addmm(
    importer: Importer, node: Node, bias: Node, left: Node, right: Node, beta: float = 1, alpha: float = 1
) -> View:
    if (beta, alpha) != (1, 1):
        raise Unsupported("addmm with beta or alpha")
    total, offsets = product(importer, node, left, right), importer.read(bias)
    return importer.compute(total.shape, total.order, lambda *i: total[i] + offsets[i], "biased")


def reduction(
    kind: str,
    importer: Importer,
    node: Node,
    source: Node,
    dim: Sizes | int | None = None,
    keepdim: bool = False,
    dtype: Any = None,
    correction: float | None = None,
) -> View:
    x = importer.read(source)
    if not x.shape or (kind in POSITIONS and dim is None and len(x.shape) > 1):
        raise Unsupported("this form of it is not imported")
    if kind in ("sum", "mean", "any", "all") and dtype_of(node) not in HALF_FLOATS:
        x = importer.converted(x, "bool" if kind in ("any", "all") else dtype_of(node))
    dims = {each % len(x.shape) for each in ([dim] if isinstance(dim, int) else dim or range(len(x.shape)))}
    count, term = math.prod(x.shape[axis] for axis in dims), x.__getitem__
    if kind == "var":
        mean = x.reduced(dims, lambda *terms: ir.sum(*terms) / count, term, "mean")
        term, count = lambda i: (x[i] - mean(i)) ** 2, count - (1 if correction is None else correction)
    total = x.reduced(dims, _REDUCTIONS[kind], term, kind)
    kept = [axis for axis in range(len(x.shape)) if keepdim or axis not in dims]

    def element(*i: Axis) -> Expr:
        value = total(dict(zip(kept, i, strict=True)))
        return (
            value / (max(count, 0) if kind == "var" and isinstance(count, Real) else count)
            if kind in ("mean", "var")
            else value
        )

    shape = [1 if axis in dims else x.shape[axis] for axis in kept]
    result = x.compute(shape, element, "result", tuple(kept.index(a) for a in x.order if a in kept))
    return importer.adopted(result.tensor, result.order)


def cumulative_sum(importer: Importer, node: Node, source: Node, dim: int, dtype: Any = None) -> View:
    """Floats are added in float64, as torch does."""
    x = importer.read(source)
    if not x.shape or dtype is not None:
        raise Unsupported("this form of it is not imported")
    along, wide = x.order.index(dim % len(x.shape)), "float64" if is_float(dtype_of(node)) else dtype_of(node)

    def step(previous: Any, *i: Expr) -> Expr:
        return previous[i[:along] + i[along + 1 :]] + x.tensor[i].astype(wide)

    return importer.adopted(ir.scan(x.tensor.shape, step, axis=along, name="cumsum"), x.order)


def layer_norm(
    importer: Importer,
    node: Node,
    source: Node,
    normalized_shape: Sizes,
    weight: Node | None,
    bias: Node | None,
    eps: float,
) -> View:
    x, axes = importer.read(source), range(-len(normalized_shape), 0)
    scale, offset = (importer.read(each) if each else None for each in (weight, bias))
    result = rows.layer_norm(x, scale, offset, axes, eps, "layer_norm", square=lambda value: value**2)
    return importer.adopted(result.tensor, result.order)


def group_norm(importer: Importer, node: Node, source: Node, weight: Any, bias: Any, *numbers: Any) -> View:
    """Each channel is summed first, which runs on vectors in either layout."""
    x, (groups, eps) = importer.read(source), numbers[-2:]
    (batch, channels, *sizes), factors = (
        x.shape,
        [importer.read(each) if each else None for each in (weight, bias)],
    )
    width = channels // groups

    def group_mean(term: Callable[..., Expr], name: str) -> View:
        places, member = [ir.reduce_axis(each) for each in sizes], ir.reduce_axis(width)

        def channel(n: Expr, c: Expr) -> Expr:
            return (ir.sum(term(n, c, *places), places) if places else term(n, c)) / math.prod(sizes)

        means = importer.compute((batch, channels), (0, 1), channel, f"channel_{name}")
        return importer.compute(
            (batch, groups), (0, 1), lambda n, g: ir.sum(means[n, g * width + member], member) / width, name
        )

    def by_channel(grouped: Callable[..., Expr], name: str) -> View:
        return importer.compute((batch, channels), (0, 1), lambda n, c: grouped((n, c // width)), name)

    centre = by_channel(group_mean(lambda *i: x[i], "mean").__getitem__, "centre")
    variance = group_mean(lambda *i: (x[i] - centre[i[:2]]) ** 2, "variance")
    gain = by_channel(lambda i: 1 / ir.sqrt(variance[i] + eps), "gain")

    def element(*i: Expr) -> Expr:
        value = (x[i] - centre[i[:2]]) * gain[i[:2]]
        value = value * factors[0][i[1:2]] if factors[0] else value
        return value + factors[1][i[1:2]] if factors[1] else value

    return importer.compute(x.shape, x.order, element, "group_norm")


def softmax(
    is_safe: bool, importer: Importer, node: Node, source: Node, dim: int, _widens: Any = None
) -> View:
    if not rank_of(source):
        raise Unsupported("a softmax of a scalar")
    result = rows.softmax(importer.read(source), [dim], "softmax", is_safe)
    return importer.adopted(result.tensor, result.order)


def attention(
    importer: Importer,
    node: Node,
    query: Node,
    key: Node,
    value: Node,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Node | None = None,
    scale: float | None = None,
) -> View:
    if dropout_p:
        raise Unsupported("attention with dropout")
    q, k, v = (importer.read(each) for each in (query, key, value))
    mask = importer.read(attn_mask) if attn_mask else None
    keys = k.shape[-2]
    if (
        attn_mask
        and mask
        and isinstance(keys, int)
        and mask.shape[-1] == keys > 1
        and _is_cached(importer, key)
    ):
        symbol = sympy.Symbol(f"filled_{attn_mask.name}", integer=True)
        keys = importer.sizes.new(symbol, 1, keys, [min(keys, _TYPICALLY_FILLED)])
        importer.masks[symbol] = attn_mask
        # A kernel reads its sizes from shapes, so this one needs an argument, though nothing is read of it.
        importer.derived((keys,), (0,), partial(torch.zeros, k.shape[-2], dtype=torch.bool), dtype="bool")
    k, v = (_for_each_head(importer, each, q.shape[1], keys) for each in (k, v))
    result = rows.attention(q, k, v, mask, is_causal, scale, "attention", order_of(node))
    return importer.adopted(result.tensor, result.order)


def _for_each_head(importer: Importer, x: View, heads: int, keys: Any) -> View:
    batch, own, length, width = x.shape
    if (own, length) == (heads, keys):
        return x
    group = heads // own
    return importer.compute(
        (batch, heads, keys, width), x.order, lambda b, h, *i: x[b, h // group, *i], "heads"
    )


def _is_cached(importer: Importer, key: Node) -> bool:
    """Whether it is a part of the model's state, as updated."""
    while key.op == "call_function" and (is_view(key) or name_of(key) in UPDATES):
        key = key.all_input_nodes[0]
    return key in (importer.scope.state or ())


def filled_length(mask: View) -> Expr:
    """How many keys there are up to the last one that some query sees. One that sees none needs them all."""
    *outer, keys = (ir.reduce_axis(extent) for extent in mask.shape)
    is_seen = mask[*outer, keys] if mask.tensor.dtype == "bool" else ~(mask[*outer, keys] < _HIDDEN)
    last = ir.max(ir.where(is_seen, keys.astype("int32") + 1, 0), keys)
    return ir.max(ir.where(last == 0, keys.extent, last), outer).astype("int64")


LAYERS: dict[str, Callable[..., View]] = {
    "mm": product,
    "bmm": product,
    "addmm": addmm,
    **{kind: partial(reduction, kind) for kind in _REDUCTIONS},
    "cumsum": cumulative_sum,
    "native_layer_norm": layer_norm,
    "native_group_norm": group_norm,
    "_softmax": partial(softmax, False),
    "_safe_softmax": partial(softmax, True),
    ATTENTION: attention,
}
