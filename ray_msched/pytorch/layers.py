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
from ray_msched.ir import Axis, Expr, Tensor
from ray_msched.ir.walk import reads
from ray_msched.operators.layers import rows, windows
from ray_msched.operators.layers.view import Order, View
from ray_msched.pytorch.importer import Importer, Unsupported, channels_last, order_of, shape_of

Sizes = Sequence[int]


def _adopted(importer: Importer, tensor: Tensor, order: Order) -> View:
    """Tell the importer of a layer's result, and of the tensors that the layer made on the way."""
    if tensor not in importer.tensors:
        for read in reads(tensor.body) if tensor.body is not None else ():
            _adopted(importer, read.tensor, order)
        importer.tensors.append(tensor)
    return View(tensor, order)


def product(importer: Importer, node: Node, left: Node, right: Node) -> View:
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
) -> View:
    if (beta, alpha) != (1, 1):
        raise Unsupported("addmm with beta or alpha")
    total, offsets = product(importer, node, left, right), importer.read(bias)
    return importer.compute(total.shape, total.order, lambda *i: total[i] + offsets[i], "biased")


def _each(sizes: Sizes, rank: int) -> Sizes:
    return [sizes] * rank if isinstance(sizes, int) else list(sizes) * (rank // len(sizes))


def _image(importer: Importer, image: Node, *numbers: Sizes) -> tuple[View, windows.Geometry]:
    """The image with its channels last, and a window's kernel, stride, padding and dilation."""
    order = channels_last(len(shape_of(image)))
    geometry = windows.Geometry(*(_each(each, len(order) - 2) for each in numbers))
    return importer.read(image, order).transposed(order), geometry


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
) -> View:
    """`norm` is a batch-norm on its result, which is folded into the weights."""
    if transposed:
        raise Unsupported("a transposed convolution")
    shape, (outputs, _, *kernel) = shape_of(node), shape_of(weight)
    x, geometry = _image(importer, image, kernel, stride, padding, dilation)
    by_taps = (*range(2, len(shape)), 1, 0)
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

    taps_first = filters.transposed(by_taps)
    result = windows.conv(x, taps_first, geometry, groups, "convolution", omits_ones=True)
    total = _adopted(importer, result, channels_last(len(shape)))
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


def batch_norm(importer: Importer, node: Node, image: Node, *_: Any) -> View:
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
) -> View:
    if ceil_mode or len(shape_of(image)) != 4:
        raise Unsupported("pooling with ceil_mode, or without a batch")
    x, geometry = _image(importer, image, kernel_size, stride or kernel_size, padding, dilation)
    return _adopted(importer, windows.pool(x, geometry, ir.max, -math.inf, "pool"), channels_last(4))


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
) -> View:
    if ceil_mode or len(shape_of(image)) != 4 or (any(padding) and not count_include_pad):
        raise Unsupported("pooling with ceil_mode, without a batch, or that leaves its padding out")
    x, geometry = _image(importer, image, kernel_size, stride or kernel_size, padding, (1,))
    count = divisor_override or math.prod(geometry.kernel)
    result = windows.pool(x, geometry, lambda *terms: ir.sum(*terms) / count, 0, "pool")
    return _adopted(importer, result, channels_last(4))


def adaptive_average_pool(importer: Importer, node: Node, image: Node, output_size: Sizes) -> View:
    pairs = list(zip(shape_of(image)[-2:], output_size, strict=True))
    if any(size % count for size, count in pairs):
        raise Unsupported("adaptive pooling with uneven windows")
    return average_pool(importer, node, image, [size // count for size, count in pairs])


def reduction(
    kind: str, importer: Importer, node: Node, source: Node, dim: Sizes | None = None, keepdim: bool = False
) -> View:
    x = importer.read(source)
    if not x.shape:
        raise Unsupported("a reduction of a scalar")
    dims = {each % len(x.shape) for each in dim or range(len(x.shape))}
    total = x.reduced(dims, {"amax": ir.max, "amin": ir.min}.get(kind, ir.sum), x.__getitem__, kind)
    kept = [axis for axis in range(len(x.shape)) if keepdim or axis not in dims]

    def element(*i: Axis) -> Expr:
        value = total(dict(zip(kept, i, strict=True)))
        return value / math.prod(x.shape[axis] for axis in dims) if kind == "mean" else value

    result = x.compute(shape_of(node), element, "result", tuple(kept.index(a) for a in x.order if a in kept))
    return _adopted(importer, result.tensor, result.order)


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
    return _adopted(importer, result.tensor, result.order)


def softmax(
    is_safe: bool, importer: Importer, node: Node, source: Node, dim: int, _widens: Any = None
) -> View:
    if not shape_of(source):
        raise Unsupported("a softmax of a scalar")
    result = rows.softmax(importer.read(source), [dim], "softmax", is_safe)
    return _adopted(importer, result.tensor, result.order)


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
    if dropout_p or shape_of(query)[:2] != shape_of(key)[:2]:
        raise Unsupported("attention with dropout, or with grouped keys")
    q, k, v = (importer.read(each) for each in (query, key, value))
    mask = importer.read(attn_mask) if attn_mask else None
    result = rows.attention(q, k, v, mask, is_causal, scale, "attention", order_of(node))
    return _adopted(importer, result.tensor, result.order)


BATCH_NORM = "_native_batch_norm_legit_no_training"
LAYERS: dict[str, Callable[..., View]] = {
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
