"""ATen's convolutions, batch norm and pooling, as expressions.

Each function takes the importer and the node, and then the operator's own arguments.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ray_msched import ir
from ray_msched.ir import Expr
from ray_msched.ir.functions import all_of
from ray_msched.ir.normal_form import identity
from ray_msched.ir.promotion import as_expr
from ray_msched.ir.sizes import tiles_in
from ray_msched.operators.layers import windows
from ray_msched.operators.layers.view import View
from ray_msched.pytorch.importer import Importer, channels_last, dtype_of, rank_of
from ray_msched.pytorch.symbols import Unsupported
from ray_msched.pytorch.weights import panels_of

Sizes = Sequence[int]
BATCH_NORM = "_native_batch_norm_legit_no_training"
_LEAST_QUANTISED = 64  # terms in a convolution's sum


def _each(sizes: Sizes, rank: int) -> Sizes:
    return [sizes] * rank if isinstance(sizes, int) else list(sizes) * (rank // len(sizes))


def _image(importer: Importer, image: Node, *numbers: Sizes) -> tuple[View, windows.Geometry]:
    """The image with its channels last, and a window's kernel, stride, padding and dilation."""
    order = channels_last(rank_of(image))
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
    rank, (outputs, _, *kernel) = rank_of(node), importer.shape(weight)
    x, geometry = _image(importer, image, kernel, stride, padding, dilation)
    by_taps, derive, nodes = (*range(2, rank), 1, 0), None, [weight]
    if transposed:
        filters, offsets = (
            importer.read(weight, (*range(2, rank), 0, 1)),
            importer.read(bias) if bias else None,
        )
        result = _spread(x, filters, geometry, _each(output_padding, rank - 2), groups)
    else:
        if norm is not None:
            gain, shift, statistics = _folding(norm)
            derive, nodes = lambda w, *s: w * gain(*s).view(-1, *[1] * (rank - 1)), [weight, *statistics]
        filters = _filters(importer, by_taps, derive, nodes).transposed(by_taps)
        if norm is None:
            offsets = importer.read(bias) if bias else None
        else:
            moved = (lambda b, *s: b * gain(*s) + shift(*s)) if bias else shift
            offsets = importer.derived((outputs,), (0,), moved, *([bias] if bias else []), *statistics)
        result = windows.conv(x, filters, geometry, groups, "convolution", omits_ones=True)
    total = importer.adopted(result, channels_last(rank))
    if offsets is None:
        return total
    return importer.compute(total.shape, total.order, lambda *i: total[i] + offsets[i[1:2]], "biased")


def _filters(
    importer: Importer, by_taps: tuple[int, ...], derive: Callable[..., Any] | None, nodes: list[Node]
) -> View:
    outputs, *terms = shape = importer.shape(nodes[0])
    is_constant = all(each in importer.constants for each in nodes)
    if not (importer.scope.weights and is_constant and math.prod(terms) >= _LEAST_QUANTISED):
        return (
            importer.derived(shape, by_taps, derive, *nodes) if derive else importer.read(nodes[0], by_taps)
        )

    def matrix(*values: torch.Tensor) -> torch.Tensor:
        return (derive(*values) if derive else values[0]).permute(by_taps).flatten(0, -2)

    def element(*i: Expr) -> Expr:
        row = i[by_taps[0]]
        for axis in by_taps[1:-1]:
            row = row * shape[axis] + i[axis]
        return column(row, i[0])

    column = panels_of(importer, math.prod(terms), outputs, "float32", matrix, *nodes)
    return importer.compute(shape, by_taps, element, "weights")


def _spread(x: View, filters: View, geometry: windows.Geometry, extra: Sizes, groups: int) -> ir.Tensor:
    """A transposed convolution. `filters` is (ci, co / groups, kernel...), and `x` has its channels last."""
    (batch, *sizes, channels), outputs = x.shape, filters.shape[1]
    taps, rc = windows.taps(geometry.kernel), ir.reduce_axis(channels // groups, "rc")
    axes = list(zip(sizes, *geometry, strict=True))
    extents = [(size - 1) * step - 2 * pad + gap * (span - 1) + 1 for size, span, step, pad, gap in axes]

    def element(n: Expr, *i: Expr) -> Expr:
        tests, places = [], []
        for place, tap, (size, _, step, pad, gap) in zip(i, taps, axes, strict=False):
            spread = place + pad - tap * gap
            tests += [spread >= 0, spread < size * step, *([spread % step == 0] if step > 1 else [])]
            places.append(spread // step)
        channel, own = (rc, i[-1]) if groups == 1 else (i[-1] // outputs * rc.extent + rc, i[-1] % outputs)
        term = View(x.tensor, x.order, False)[n, *places, channel] * filters[channel, own, *taps]
        return ir.sum(ir.where(all_of(tests), term, 0), [*taps, rc])

    shape = (batch, *(extent + more for extent, more in zip(extents, extra, strict=True)), outputs * groups)
    return ir.compute(shape, element, "convolution")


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
    if dtype_of(image) != "float32":
        raise Unsupported("this form of it is not imported")
    gain, shift = (importer.derived(x.shape[1:2], (0,), each, *nodes) for each in functions)
    return importer.compute(x.shape, x.order, lambda *i: x[i] * gain[i[1:2]] + shift[i[1:2]], "batch_norm")


def max_pool(
    rank: int,
    importer: Importer,
    node: Node,
    image: Node,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> View:
    numbers = kernel_size, stride or kernel_size, padding, dilation
    if ceil_mode or rank_of(image) != rank + 2:
        geometry = windows.Geometry(*(_each(each, rank) for each in numbers))
        return _pooled(
            importer, node, image, ir.max, [_sliding(*each) for each in zip(*geometry, strict=True)]
        )
    x, geometry = _image(importer, image, *numbers)
    result = windows.pool(x, geometry, ir.max, identity("max", x.tensor.dtype).value, "pool")
    return importer.adopted(result, channels_last(rank + 2))


def average_pool(
    rank: int,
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
    numbers = kernel_size, stride or kernel_size, padding, (1,)
    if ceil_mode or rank_of(image) != rank + 2 or (any(padding) and not count_include_pad):
        geometry = windows.Geometry(*(_each(each, rank) for each in numbers))
        margins = geometry.padding if count_include_pad else [0] * rank
        spans = [_sliding(*each) for each in zip(*geometry, strict=True)]
        return _pooled(importer, node, image, ir.sum, spans, margins, divisor_override)
    x, geometry = _image(importer, image, *numbers)
    count = divisor_override or math.prod(geometry.kernel)
    result = windows.pool(x, geometry, lambda *terms: ir.sum(*terms) / count, 0, "pool")
    return importer.adopted(result, channels_last(rank + 2))


def adaptive_pool(is_max: bool, importer: Importer, node: Node, image: Node, output_size: Sizes) -> View:
    pairs = list(zip(importer.shape(image)[-len(output_size) :], output_size, strict=True))
    if all(isinstance(size, int) and not size % count for size, count in pairs):
        return (max_pool if is_max else average_pool)(
            len(pairs), importer, node, image, [s // n for s, n in pairs]
        )
    spans = [
        _Span(tiles_in(size, count) + 1, lambda i, n=size, c=count: (i * n // c, tiles_in((i + 1) * n, c)))  # type: ignore[misc]
        for size, count in pairs
    ]
    return _pooled(importer, node, image, ir.max if is_max else ir.sum, spans, [0] * len(pairs))


class _Span(NamedTuple):
    """One axis of a window: at most so many taps, `gap` apart, from the start to the end that `at` gives."""

    taps: Any
    at: Callable[[Expr], tuple[Expr, Expr]]
    gap: int = 1


def _sliding(kernel: int, stride: int, padding: int, dilation: int) -> _Span:
    return _Span(kernel, lambda i: (i * stride - padding, i * stride - padding + kernel * dilation), dilation)


def _pooled(
    importer: Importer,
    node: Node,
    image: Node,
    reduce: Callable[..., Expr],
    spans: Sequence[_Span],
    margins: Sizes = (),
    divisor: int | None = None,
) -> View:
    """Any pooling over the last axes. An average counts what it covers of the image and its margins."""
    x, outer = importer.read(image), rank_of(image) - len(spans)
    exact, sizes, taps = (
        View(x.tensor, x.order, False),
        x.shape[outer:],
        [ir.reduce_axis(each.taps) for each in spans],
    )

    def element(*i: Expr) -> Expr:
        ends = [span.at(place) for span, place in zip(spans, i[outer:], strict=True)]
        places = [start + tap * span.gap for (start, _), tap, span in zip(ends, taps, spans, strict=True)]
        inside = [
            (p >= 0) & (p < size) & (p < end) for p, size, (_, end) in zip(places, sizes, ends, strict=True)
        ]
        term = exact[*i[:outer], *places]
        total = reduce(ir.where(all_of(inside), term, identity(reduce.__name__, term.dtype)), taps)
        if reduce is ir.max:
            return total
        covered: Any = (
            ir.minimum(end, size + margin) - ir.maximum(start, -margin)
            for (start, end), size, margin in zip(ends, sizes, margins, strict=True)
        )
        return total / (divisor or as_expr(math.prod(covered)).astype(term.dtype))

    return importer.compute(importer.shape(node), x.order, element, "pool")


WINDOWS: dict[str, Callable[..., View]] = {
    "convolution": convolution,
    BATCH_NORM: batch_norm,
    **{f"max_pool{rank}d_with_indices": partial(max_pool, rank) for rank in (2, 3)},
    **{f"avg_pool{rank}d": partial(average_pool, rank) for rank in (2, 3)},
    **{f"_adaptive_avg_pool{rank}d": partial(adaptive_pool, False) for rank in (2, 3)},
    **{f"adaptive_max_pool{rank}d": partial(adaptive_pool, True) for rank in (2, 3)},
}
