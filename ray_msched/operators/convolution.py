"""Convolutions: channels-last cross-correlations, with weights of shape (kernel..., ci / groups, co)."""

from __future__ import annotations

from collections.abc import Callable

from ray_msched import ir
from ray_msched.errors import Error
from ray_msched.ir import Axis, ComputeDAG, Expr, Tensor
from ray_msched.ir.functions import all_of
from ray_msched.ir.sizes import index_of
from ray_msched.operators import layers
from ray_msched.operators.common import epilogue
from ray_msched.operators.layers.view import View
from ray_msched.operators.layers.windows import Geometry, Windows, taps


def _convolve(
    x: Tensor, co: int, kernel: int, stride: int, padding: int, dilation: int, groups: int, constant: bool
) -> tuple[Tensor, Tensor]:
    """The weights, and the convolution of `x` with them."""
    _, *sizes, ci = x.shape
    if ci % groups or co % groups:
        raise Error(f"groups={groups} must divide both ci={ci} and co={co}.")
    weight = ir.placeholder((*[kernel] * len(sizes), ci // groups, co), x.dtype, "W", constant=constant)
    return weight, layers.conv(x, weight, stride=stride, padding=padding, dilation=dilation, groups=groups)


def conv1d(
    n: int = 1,
    w: int = 256,
    ci: int = 64,
    co: int = 128,
    kernel: int = 3,
    stride: int = 1,
    padding: int = 1,
    dilation: int = 1,
    groups: int = 1,
    dtype: str = "float32",
    constant: bool = False,
) -> ComputeDAG:
    """Convolution of X (n, w, ci)."""
    x = ir.placeholder((n, w, ci), dtype, "X")
    weight, conv = _convolve(x, co, kernel, stride, padding, dilation, groups, constant)
    return ComputeDAG([x, weight], [conv])


def conv2d(
    n: int = 1,
    h: int = 56,
    w: int = 56,
    ci: int = 64,
    co: int = 64,
    kernel: int = 3,
    stride: int = 1,
    padding: int = 1,
    dilation: int = 1,
    groups: int = 1,
    bias: bool = False,
    activation: str = "none",
    dtype: str = "float32",
    constant: bool = False,
) -> ComputeDAG:
    """Convolution of X (n, h, w, ci), with an optional bias and activation."""
    x = ir.placeholder((n, h, w, ci), dtype, "X")
    weight, conv = _convolve(x, co, kernel, stride, padding, dilation, groups, constant)
    offsets = ir.placeholder((co,), dtype, "bias", constant=constant) if bias else None
    return ComputeDAG([x, weight, offsets] if offsets else [x, weight], [epilogue(conv, offsets, activation)])


def conv3d(
    n: int = 1,
    d: int = 8,
    h: int = 28,
    w: int = 28,
    ci: int = 32,
    co: int = 32,
    kernel: int = 3,
    stride: int = 1,
    padding: int = 1,
    dilation: int = 1,
    groups: int = 1,
    dtype: str = "float32",
    constant: bool = False,
) -> ComputeDAG:
    """Convolution of X (n, d, h, w, ci)."""
    x = ir.placeholder((n, d, h, w, ci), dtype, "X")
    weight, conv = _convolve(x, co, kernel, stride, padding, dilation, groups, constant)
    return ComputeDAG([x, weight], [conv])


def conv2d_bn_relu(
    n: int = 1,
    h: int = 56,
    w: int = 56,
    ci: int = 64,
    co: int = 64,
    kernel: int = 3,
    stride: int = 1,
    padding: int = 1,
    dilation: int = 1,
    groups: int = 1,
    dtype: str = "float32",
    constant: bool = False,
) -> ComputeDAG:
    """max(0, (conv2d + bias) * scale + offset); the inputs are X, W, bias, offset and scale."""
    x = ir.placeholder((n, h, w, ci), dtype, "X")
    weight, conv = _convolve(x, co, kernel, stride, padding, dilation, groups, constant)
    bias, offset, scale = (
        ir.placeholder((co,), dtype, name, constant=constant) for name in ("bias", "offset", "scale")
    )
    out = ir.compute(
        conv.shape,
        lambda n, h, w, c: ir.maximum((conv[n, h, w, c] + bias[c]) * scale[c] + offset[c], 0),
        "out",
    )
    return ComputeDAG([x, weight, bias, offset, scale], [out])


def depthwise_conv2d(
    n: int = 1,
    h: int = 112,
    w: int = 112,
    c: int = 32,
    kernel: int = 3,
    stride: int = 1,
    padding: int = 1,
    dilation: int = 1,
    multiplier: int = 1,
    dtype: str = "float32",
    constant: bool = False,
) -> ComputeDAG:
    """Convolution of each channel of X (n, h, w, c) by itself, with W (multiplier, kernel, kernel, c)."""
    x = ir.placeholder((n, h, w, c), dtype, "X")
    weight = ir.placeholder((multiplier, kernel, kernel, c), dtype, "W", constant=constant)
    geometry = Geometry([kernel] * 2, [stride] * 2, [padding] * 2, [dilation] * 2)
    windows = Windows(View.of(x, broadcasts=False), geometry)

    def element(under: Callable[[Expr], Expr], c: Axis) -> Expr:
        channel, copy = (c, 0) if multiplier == 1 else (c // multiplier, c % multiplier)
        return ir.sum(under(channel) * weight[copy, *windows.taps, channel], windows.taps)

    return ComputeDAG([x, weight], [windows.compute(c * multiplier, element, "conv")])


def conv2d_transpose(
    n: int = 1,
    h: int = 4,
    w: int = 4,
    ci: int = 512,
    co: int = 256,
    kernel: int = 4,
    stride: int = 2,
    padding: int = 1,
    dtype: str = "float32",
    constant: bool = False,
) -> ComputeDAG:
    """Transposed convolution of X (n, h, w, ci) with W (kernel, kernel, ci, co)."""
    x = ir.placeholder((n, h, w, ci), dtype, "X")
    weight = ir.placeholder((kernel, kernel, ci, co), dtype, "W", constant=constant)
    sizes = [(size - 1) * stride - 2 * padding + kernel for size in (h, w)]
    if any(index_of(size).bounds()[0] < 1 for size in sizes):
        raise Error(f"padding={padding} leaves nothing of the output. Use less padding.")
    offsets, rc = taps([kernel] * 2), ir.reduce_axis(ci, "rc")

    def element(n: Axis, i: Axis, j: Axis, c: Axis) -> Expr:
        spread = [place + padding - tap for place, tap in zip((i, j), offsets, strict=True)]
        tests = [place % stride == 0 for place in spread if stride > 1]
        tests += [(place >= 0) & (place < size * stride) for place, size in zip(spread, (h, w), strict=True)]
        term = x[n, *(place // stride for place in spread), rc] * weight[*offsets, rc, c]
        return ir.sum(ir.where(all_of(tests), term, 0), [*offsets, rc])

    return ComputeDAG(
        [x, weight], [ir.compute((n, *sizes, co), lambda n, h, w, c: element(n, h, w, c), "conv")]
    )
