"""Convolution and pooling: windows that slide over a padded, channels-last image."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ray_msched import ir
from ray_msched.errors import Error
from ray_msched.ir import Axis, Expr, Tensor
from ray_msched.ir.dtypes import Scalar
from ray_msched.ir.functions import all_of
from ray_msched.ir.sizes import index_of
from ray_msched.operators.layers.view import View


class Geometry(NamedTuple):
    """Each has one number for each axis between the batch and the channels."""

    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]


class Windows:
    """Every place of a window in an image that is padded with `fill`. `taps` run over one window."""

    def __init__(self, image: View, geometry: Geometry, fill: Scalar = 0) -> None:
        self._geometry, self._image = geometry, _padded(image, geometry.padding, fill)
        self.taps = taps(geometry.kernel)
        sizes = self._image.shape[1:-1]
        spans = tuple(
            gap * (tap.extent - 1) + 1 for tap, gap in zip(self.taps, geometry.dilation, strict=True)
        )
        if any(index_of(size - span).bounds()[0] < 0 for span, size in zip(spans, sizes, strict=True)):
            raise Error(
                f"a window that spans {spans} does not fit in the padded image, of size {sizes}. "
                "Use a smaller kernel, or more padding."
            )
        self._counts = [
            (size - span) // step + 1 for size, span, step in zip(sizes, spans, geometry.stride, strict=True)
        ]

    def compute(
        self, channels: int, element: Callable[[Callable[[Expr], Expr], Axis], Expr], name: str
    ) -> Tensor:
        """An image of `element(under, c)` for each window, where `under(channel)` reads at the taps."""
        shape = (self._image.shape[0], *self._counts, channels)

        def pixel(n: Axis, *i: Axis) -> Expr:
            moves = zip(i[:-1], self._geometry.stride, self.taps, self._geometry.dilation, strict=True)
            place = [_scaled(at, step) + _scaled(tap, gap) for at, step, tap, gap in moves]
            return element(lambda channel: self._image[n, *place, channel], i[-1])

        return self._image.compute(shape, pixel, name, tuple(range(len(shape))), _labels(shape)).tensor


def taps(kernel: Sequence[int]) -> list[Axis]:
    names = "dhw"[-len(kernel) :] if len(kernel) <= 3 else map(str, range(len(kernel)))
    return [ir.reduce_axis(size, f"r{name}") for size, name in zip(kernel, names, strict=True)]


def conv(
    image: View, weight: View, geometry: Geometry, groups: int, name: str, omits_ones: bool = False
) -> Tensor:
    """`weight` is (kernel..., ci / groups, co). Some stored hashes omit `// 1` and `* 1`."""
    *_, inputs, outputs = weight.shape
    windows, rc = Windows(image, geometry), ir.reduce_axis(inputs, "rc")

    def first_input(c: Axis) -> Expr:
        if omits_ones:
            return _scaled(c if groups == outputs else c // (outputs // groups), inputs)
        return c // (outputs // groups) * inputs

    def element(under: Callable[[Expr], Expr], c: Axis) -> Expr:
        term = under(rc if groups == 1 else first_input(c) + rc) * weight[*windows.taps, rc, c]
        return ir.sum(term, [*windows.taps, rc])

    return windows.compute(outputs, element, name)


def pool(image: View, geometry: Geometry, reduce: Callable[..., Expr], fill: Scalar, name: str) -> Tensor:
    windows = Windows(image, geometry, fill)
    return windows.compute(image.shape[-1], lambda under, c: reduce(under(c), windows.taps), name)


def _padded(image: View, padding: Sequence[int], fill: Scalar) -> View:
    if not any(padding):
        return image
    batch, *sizes, channels = image.shape

    def element(n: Axis, *i: Axis) -> Expr:
        axes = list(zip(i[:-1], sizes, padding, strict=True))
        inside = all_of([(at >= pad) & (at < size + pad) for at, size, pad in axes if pad])
        return ir.where(inside, image[n, *(at - pad for at, _, pad in axes), i[-1]], fill)

    shape = (batch, *(size + 2 * pad for size, pad in zip(sizes, padding, strict=True)), channels)
    return image.compute(shape, element, "padded", labels=_labels(shape))


def _scaled(index: Expr, factor: int) -> Expr:
    return index if factor == 1 else index * factor


def _labels(shape: Sequence[int]) -> str:
    return f"n{'dhw'[2 - len(shape) :]}c"
