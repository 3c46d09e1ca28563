"""Softmax, layer norm and attention: the layers that scale by a statistic of each row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf, prod

from ray_msched import ir
from ray_msched.ir import Axis, Expr
from ray_msched.ir.dtypes import promote
from ray_msched.operators.layers.view import Order, View


def wide(value: Expr) -> Expr:
    """At least float32, since a sum of squares soon overflows float16."""
    return value.astype(promote(value.dtype, "float32"))


def softmax(x: View, axes: Sequence[int], name: str, is_safe: bool = False) -> View:
    """A safe one gives zeros for a row that is all minus infinity, and the other NaN."""
    peak = x.reduced(axes, ir.max, x.__getitem__, "peak")
    powers = x.compute(x.shape, lambda *i: ir.exp(x[i] - peak(i)), "powers")
    total = x.reduced(axes, ir.sum, powers.__getitem__, "total")

    def element(*i: Axis) -> Expr:
        share = powers[i] / total(i)
        return ir.where(peak(i) == -inf, 0, share) if is_safe else share

    return x.compute(x.shape, element, name)


def layer_norm(
    x: View,
    scale: View | None,
    offset: View | None,
    axes: Sequence[int],
    eps: float,
    name: str,
    square: Callable[[Expr], Expr] = lambda value: value * value,
) -> View:
    """`scale` and `offset` run along `axes`. Stored hashes spell the `square` in two ways."""
    count = prod(x.shape[axis] for axis in axes)
    mean = x.reduced(axes, lambda *terms: ir.sum(*terms) / count, lambda i: wide(x[i]), "mean")
    gain = x.reduced(
        axes,
        lambda *terms: 1 / ir.sqrt(ir.sum(*terms) / count + eps),
        lambda i: square(x[i] - mean(i)),
        "gain",
    )

    def element(*i: Axis) -> Expr:
        value, along = (x[i] - mean(i)) * gain(i), [i[axis] for axis in axes]
        value = value * scale[along] if scale else value
        return (value + offset[along] if offset else value).astype(x.tensor.dtype)

    return x.compute(x.shape, element, name, labels="ij")


def attention(
    query: View,
    key: View,
    value: View,
    mask: View | None,
    is_causal: bool,
    scale: float | None,
    name: str,
    order: Order | None = None,
) -> View:
    """The result has that `order`; the scores are row-major, however the operands are laid out."""
    *rows, depth = query.shape
    square, plain = (*rows, key.shape[-2]), tuple(range(len(rows) + 1))
    k, t = ir.reduce_axis(depth, "k"), ir.reduce_axis(key.shape[-2], "t")
    factor = (depth or 1) ** -0.5 if scale is None else scale
    scores = query.compute(
        square, lambda *i: ir.sum(query[*i[:-1], k] * key[*i[:-2], i[-1], k], k), "scores", plain, "bhij"
    )

    def logit(*i: Axis) -> Expr:
        logit = scores[i] * factor
        if mask:
            logit = ir.where(mask[i], logit, -inf) if mask.tensor.dtype == "bool" else logit + mask[i]
        return ir.where(i[-1] <= i[-2], logit, -inf) if is_causal else logit

    logits = scores.compute(square, logit, "logits", labels="bhij")
    weights = softmax(logits, [-1], "softmax", is_safe=mask is not None)
    return weights.compute(
        (*rows, value.shape[-1]),
        lambda *i: ir.sum(weights[*i[:-1], t] * value[*i[:-2], t, i[-1]], t),
        name,
        order,
        "bhid",
    )
