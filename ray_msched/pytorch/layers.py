"""ATen's products, convolutions, pooling, norms, reductions and attention, as expressions.

Each function takes the importer and the node, and then the operator's own arguments.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from ray_msched import ir
from ray_msched.ir import Axis, Expr
from ray_msched.operators.common import all_of, scaled
from ray_msched.pytorch.importer import Importer, Laid, Unsupported, channels_last, order_of, shape_of

Sizes = Sequence[int]


def product(importer: Importer, node: Node, left: Node, right: Node) -> Laid:
    """mm and bmm. A weight is stored with its outputs innermost, however the model keeps it."""
    shape = shape_of(node)
    plain = tuple(range(len(shape)))
    a, b = importer.read(left), importer.read(right, plain if right in importer.constants else None)
    k = ir.reduce_axis(a.shape[-1], "k")
    return importer.compute(
        shape, plain, lambda *i: ir.sum(a[*i[:-1], k] * b[*i[:-2], k, i[-1]], k), "product"
    )


def addmm(
    importer: Importer, node: Node, bias: Node, left: Node, right: Node, beta: float = 1, alpha: float = 1
) -> Laid:
    if (beta, alpha) != (1, 1):
        raise Unsupported("addmm with beta or alpha")
    total, offsets = product(importer, node, left, right), importer.read(bias)
    return importer.compute(total.shape, total.order, lambda *i: total[i] + offsets[i], "biased")


def _each(sizes: Sizes, rank: int) -> Sizes:
    return [sizes] * rank if isinstance(sizes, int) else list(sizes) * (rank // len(sizes))


def _windows(
    importer: Importer,
    image: Node,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    fill: float,
) -> tuple[Callable[..., Expr], list[Axis]]:
    """The taps of a window, and a function of batch, channel and output position that reads under them."""
    batch, channels, *sizes = shape_of(image)
    stride, padding, dilation = (_each(each, len(sizes)) for each in (stride, padding, dilation))
    padded = x = importer.read(image, channels_last(2 + len(sizes)))

    def inside(n: Axis, c: Axis, *place: Axis) -> Expr:
        tests = [
            (at >= pad) & (at < size + pad)
            for at, size, pad in zip(place, sizes, padding, strict=True)
            if pad
        ]
        return ir.where(
            all_of(tests), x[n, c, *(at - pad for at, pad in zip(place, padding, strict=True))], fill
        )

    if any(padding):
        grown = [size + 2 * pad for size, pad in zip(sizes, padding, strict=True)]
        padded = importer.compute((batch, channels, *grown), x.order, inside, "padded")
    taps = [ir.reduce_axis(size, f"r{axis}") for axis, size in enumerate(_each(kernel, len(sizes)))]

    def under(n: Axis, c: Expr, place: Sequence[Axis]) -> Expr:
        moves = zip(place, stride, taps, dilation, strict=True)
        return padded[n, c, *(scaled(at, step) + scaled(tap, gap) for at, step, tap, gap in moves)]

    return under, taps


def convolution(
    importer: Importer,
    node: Node,
    image: Node,
    weight: Node,
    bias: Node | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    norm: Node | None = None,
) -> Laid:
    """`norm` is a batch-norm on its result, which is folded into the weights."""
    if transposed:
        raise Unsupported("a transposed convolution")
    shape, (outputs, inputs, *kernel) = shape_of(node), shape_of(weight)
    under, taps = _windows(importer, image, kernel, stride, padding, dilation, 0.0)
    by_taps, rc = (*range(2, len(shape)), 1, 0), ir.reduce_axis(inputs, "rc")
    if norm is None:
        filters, offsets = importer.read(weight, by_taps), importer.read(bias) if bias else None
    else:
        gain, shift, nodes = _folding(norm)
        per_output = (-1, *[1] * (len(shape) - 1))
        filters = importer.derived(
            shape_of(weight), by_taps, lambda w, *s: w * gain(*s).view(per_output), weight, *nodes
        )
        moved = (lambda b, *s: b * gain(*s) + shift(*s)) if bias else shift
        offsets = importer.derived((outputs,), (0,), moved, *([bias] if bias else []), *nodes)

    def element(n: Axis, c: Axis, *place: Axis) -> Expr:
        group = c if groups == outputs else c // (outputs // groups)
        channel = rc if groups == 1 else scaled(group, inputs) + rc
        return ir.sum(under(n, channel, place) * filters[c, rc, *taps], [*taps, rc])

    total = importer.compute(shape, channels_last(len(shape)), element, "convolution")
    if offsets is None:
        return total
    return importer.compute(shape, total.order, lambda *i: total[i] + offsets[i[1:2]], "biased")


def _folding(norm: Node) -> tuple[Callable[..., torch.Tensor], Callable[..., torch.Tensor], list[Node]]:
    """A batch-norm as `x * gain + shift`, each a function of the values of those nodes."""
    _, *parameters, _, eps = norm.args
    nodes = [each for each in parameters if isinstance(each, Node)]

    def named(values: Sequence[torch.Tensor]) -> list[Any]:
        given = iter(values)
        return [
            absent if each is None else next(given)
            for each, absent in zip(parameters, (1, 0, 0, 1), strict=True)
        ]

    def gain(*values: torch.Tensor) -> torch.Tensor:
        weight, _, _, variance = named(values)
        return weight / torch.sqrt(variance + eps)

    def shift(*values: torch.Tensor) -> torch.Tensor:
        _, bias, mean, _ = named(values)
        return bias - mean * gain(*values)

    return gain, shift, nodes


def batch_norm(importer: Importer, node: Node, image: Node, *_: Any) -> Laid:
    x, (*functions, nodes) = importer.read(image), _folding(node)
    if any(each in importer.values for each in nodes):
        raise Unsupported("its statistics are computed beside it")
    gain, shift = (importer.derived(x.shape[1:2], (0,), each, *nodes) for each in functions)
    return importer.compute(x.shape, x.order, lambda *i: x[i] * gain[i[1:2]] + shift[i[1:2]], "batch_norm")


def max_pool(
    importer: Importer,
    node: Node,
    image: Node,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Laid:
    if ceil_mode or len(shape_of(image)) != 4:
        raise Unsupported("pooling with ceil_mode, or without a batch")
    under, taps = _windows(importer, image, kernel_size, stride or kernel_size, padding, dilation, -math.inf)
    return importer.compute(
        shape_of(node), channels_last(4), lambda n, c, *at: ir.max(under(n, c, at), taps), "pool"
    )


def average_pool(
    importer: Importer,
    node: Node,
    image: Node,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Laid:
    if ceil_mode or len(shape_of(image)) != 4 or (any(padding) and not count_include_pad):
        raise Unsupported("pooling with ceil_mode, without a batch, or that leaves its padding out")
    under, taps = _windows(importer, image, kernel_size, stride or kernel_size, padding, (1,), 0.0)
    count = divisor_override or math.prod(tap.extent for tap in taps)
    return importer.compute(
        shape_of(node), channels_last(4), lambda n, c, *at: ir.sum(under(n, c, at), taps) / count, "pool"
    )


def adaptive_average_pool(importer: Importer, node: Node, image: Node, output_size: Sizes) -> Laid:
    pairs = list(zip(shape_of(image)[-2:], output_size, strict=True))
    if any(size % count for size, count in pairs):
        raise Unsupported("adaptive pooling with uneven windows")
    return average_pool(importer, node, image, [size // count for size, count in pairs])


def _reduced(
    importer: Importer, x: Laid, dims: Sizes, reduce: Callable[..., Expr], term: Any, name: str
) -> Callable[..., Expr]:
    """`reduce` of `term` over those of x's axes, as a function of all of x's axes."""
    dims = [dim for dim in x.order if dim in {each % len(x.shape) for each in dims}]
    kept = [dim for dim in x.order if dim not in dims]
    axes = {dim: ir.reduce_axis(x.shape[dim], f"k{dim}") for dim in dims}

    def element(*i: Axis) -> Expr:
        at = dict(zip(kept, i, strict=True)) | axes
        return reduce(term(tuple(at[dim] for dim in range(len(x.shape)))), list(axes.values()))

    result = importer.compute([x.shape[dim] for dim in kept], tuple(range(len(kept))), element, name)
    return lambda i: result[[i[dim] for dim in kept]]


def reduction(
    kind: str, importer: Importer, node: Node, source: Node, dim: Sizes | None = None, keepdim: bool = False
) -> Laid:
    x = importer.read(source)
    if not x.shape:
        raise Unsupported("a reduction of a scalar")
    dims = {each % len(x.shape) for each in dim or range(len(x.shape))}
    total = _reduced(
        importer, x, list(dims), {"amax": ir.max, "amin": ir.min}.get(kind, ir.sum), x.__getitem__, kind
    )
    kept = [axis for axis in range(len(x.shape)) if keepdim or axis not in dims]

    def element(*i: Axis) -> Expr:
        value = total(dict(zip(kept, i, strict=True)))
        return value / math.prod(x.shape[axis] for axis in dims) if kind == "mean" else value

    return importer.compute(
        shape_of(node), tuple(kept.index(a) for a in x.order if a in kept), element, "result"
    )


def layer_norm(
    importer: Importer,
    node: Node,
    source: Node,
    normalized_shape: Sizes,
    weight: Node | None,
    bias: Node | None,
    eps: float,
) -> Laid:
    x, dims, count = importer.read(source), range(-len(normalized_shape), 0), math.prod(normalized_shape)
    scale, offset = (each and importer.read(each) for each in (weight, bias))
    mean = _reduced(importer, x, dims, lambda *a: ir.sum(*a) / count, x.__getitem__, "mean")
    gain = _reduced(
        importer,
        x,
        dims,
        lambda *a: 1 / ir.sqrt(ir.sum(*a) / count + eps),
        lambda i: (x[i] - mean(i)) ** 2,
        "gain",
    )

    def element(*i: Axis) -> Expr:
        value = (x[i] - mean(i)) * gain(i)
        value = value * scale[i] if scale else value
        return value + offset[i] if offset else value

    return importer.compute(x.shape, x.order, element, "layer_norm")


def _softmax_of(importer: Importer, x: Laid, dim: int, is_safe: bool) -> Laid:
    """A safe one gives zeros for a row that is all minus infinity, and the other NaN."""
    peak = _reduced(importer, x, [dim], ir.max, x.__getitem__, "peak")
    powers = importer.compute(x.shape, x.order, lambda *i: ir.exp(x[i] - peak(i)), "powers")
    total = _reduced(importer, x, [dim], ir.sum, powers.__getitem__, "total")

    def element(*i: Axis) -> Expr:
        share = powers[i] / total(i)
        return ir.where(peak(i) == -math.inf, 0, share) if is_safe else share

    return importer.compute(x.shape, x.order, element, "softmax")


def softmax(
    is_safe: bool, importer: Importer, node: Node, source: Node, dim: int, _widens: Any = None
) -> Laid:
    if not shape_of(source):
        raise Unsupported("a softmax of a scalar")
    return _softmax_of(importer, importer.read(source), dim, is_safe)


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
) -> Laid:
    if dropout_p or shape_of(query)[:2] != shape_of(key)[:2]:
        raise Unsupported("attention with dropout, or with grouped keys")
    q, k, v = map(importer.read, (query, key, value))
    mask, factor = attn_mask and importer.read(attn_mask), q.shape[-1] ** -0.5 if scale is None else scale
    d, t = ir.reduce_axis(q.shape[-1], "d"), ir.reduce_axis(k.shape[2], "t")
    square, plain = (*q.shape[:3], k.shape[2]), (0, 1, 2, 3)
    scores = importer.compute(
        square, plain, lambda b, h, i, j: ir.sum(q[b, h, i, d] * k[b, h, j, d], d), "scores"
    )

    def logit(*i: Axis) -> Expr:
        logit = scores[i] * factor + mask[i] if mask else scores[i] * factor
        return ir.where(i[3] <= i[2], logit, -math.inf) if is_causal else logit

    weights = _softmax_of(
        importer, importer.compute(square, plain, logit, "logits"), -1, is_safe=mask is not None
    )
    return importer.compute(
        shape_of(node),
        order_of(node),
        lambda b, h, i, j: ir.sum(weights[b, h, i, t] * v[b, h, t, j], t),
        "attention",
    )


BATCH_NORM = "_native_batch_norm_legit_no_training"
LAYERS: dict[str, Callable[..., Laid]] = {
    "mm": product,
    "bmm": product,
    "addmm": addmm,
    "convolution": convolution,
    BATCH_NORM: batch_norm,
    "max_pool2d_with_indices": max_pool,
    "avg_pool2d": average_pool,
    "_adaptive_avg_pool2d": adaptive_average_pool,
    **{kind: partial(reduction, kind) for kind in ("sum", "mean", "amax", "amin")},
    "native_layer_norm": layer_norm,
    "_softmax": partial(softmax, False),
    "_safe_softmax": partial(softmax, True),
    "_scaled_dot_product_flash_attention_for_cpu": attention,
}
