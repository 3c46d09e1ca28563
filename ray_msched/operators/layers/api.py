"""The layers as users call them: on plain tensors, with every argument checked."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from numbers import Real
from typing import Any

import numpy as np

from ray_msched import ir
from ray_msched.errors import Error
from ray_msched.ir import Tensor
from ray_msched.ir.dtypes import is_float
from ray_msched.ir.normal_form import identity
from ray_msched.ir.tensor import is_extent, label
from ray_msched.operators.layers import rows, windows
from ray_msched.operators.layers.view import View

Numbers = int | Sequence[int]


def softmax(x: Tensor, axis: Numbers = -1, *, name: str | None = None) -> Tensor:
    """`exp(x)` divided by its sum along one axis or several. Large values do not overflow."""
    _check_floats("softmax", x=x)
    return rows.softmax(View.of(x), _axes("softmax", x, axis), label(name, "softmax")).tensor


def layer_norm(
    x: Tensor,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    *,
    axis: Numbers = -1,
    eps: float = 1e-5,
    name: str | None = None,
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * scale + offset`, along one axis or several.

    `scale` and `offset` have the extents of those axes. The statistics are at least float32, and the result
    has the type of `x`.
    """
    given = {role: each for role, each in (("scale", scale), ("offset", offset)) if each is not None}
    _check_floats("layer_norm", x=x, **given)
    axes = _axes("layer_norm", x, axis)
    wanted = tuple(x.shape[each] for each in axes)
    for role, tensor in given.items():
        if tensor.shape != wanted:
            raise Error(
                f"ms.layer_norm's {role} has shape {tensor.shape}. Give it the shape {wanted}, that of the "
                f"normalised axes of {x}, or choose other axes with axis=."
            )
    if not _is_number(eps) or not eps >= 0:
        raise Error(f"ms.layer_norm's eps is a number from 0 up, not {eps!r}.")
    return rows.layer_norm(
        View.of(x), _view(scale), _view(offset), axes, float(eps), label(name, "layer_norm")
    ).tensor


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    name: str | None = None,
) -> Tensor:
    """`softmax(query @ key.T * scale) @ value`, for shapes (..., m, d), (..., n, d) and (..., n, e).

    `scale` defaults to `1 / sqrt(d)`. A float `mask` is added to the scores, and a bool one keeps those where
    it is true; a query that it leaves no key gives zeros. If `causal`, query i sees keys 0 to i. The mask,
    and the leading axes of `key` and `value`, broadcast as in NumPy.
    """
    _check_floats("attention", query=query, key=key, value=value)
    if (
        min(query.ndim, key.ndim, value.ndim) < 2
        or (key.shape[-1], key.shape[-2]) != (query.shape[-1], value.shape[-2])
        or not all(_broadcasts(each.shape[:-2], query.shape[:-2]) for each in (key, value))
    ):
        raise Error(
            f"ms.attention cannot combine the query {query}, the key {key} and the value {value}. Give them "
            "the shapes (..., m, d), (..., n, d) and (..., n, e), with leading extents that are "
            "the query's or 1."
        )
    if mask is not None:
        _check_tensors("attention", mask=mask)
        scores = (*query.shape[:-1], key.shape[-2])
        if not (is_float(mask.dtype) or mask.dtype == "bool") or not _broadcasts(mask.shape, scores):
            raise Error(
                f"ms.attention cannot use the mask {mask}. Give it bools or floats, in a shape that "
                f"broadcasts to that of the scores, {scores}."
            )
    if not isinstance(causal, bool | np.bool_):
        raise Error(f"ms.attention's causal is True or False, not {causal!r}.")
    if scale is not None and not _is_number(scale):
        raise Error(f"ms.attention's scale is a number or None, not {scale!r}.")
    q, k, v = map(View.of, (query, key, value))
    factor = None if scale is None else float(scale)
    return rows.attention(q, k, v, _view(mask), bool(causal), factor, label(name, "attention")).tensor


def conv(
    x: Tensor,
    weight: Tensor,
    *,
    stride: Numbers = 1,
    padding: Numbers = 0,
    dilation: Numbers = 1,
    groups: int = 1,
    name: str | None = None,
) -> Tensor:
    """Cross-correlation of `x` (batch, size..., ci) with `weight` (kernel..., ci / groups, co).

    `stride`, `padding` and `dilation` are one number, or one for each size. Both ends are padded with zeros.
    """
    _check_tensors("conv", x=x, weight=weight)
    _check_image("conv", x)
    if not is_extent(groups, least=1):
        raise Error(f"ms.conv's groups is a whole number from 1 up, not {groups!r}.")
    if weight.ndim != x.ndim or weight.shape[-2] * groups != x.shape[-1] or weight.shape[-1] % groups:
        raise Error(
            f"ms.conv cannot apply the weight {weight} to {x} with groups={groups}. Channels come last: give "
            "x the shape (batch, size..., ci) and the weight (kernel..., ci / groups, co), where groups "
            "divides co."
        )
    geometry = _geometry("conv", x, weight.shape[:-2], stride, padding, dilation)
    return windows.conv(_image(x), _image(weight), geometry, int(groups), label(name, "conv"))


def max_pool(
    x: Tensor,
    kernel: Numbers,
    *,
    stride: Numbers | None = None,
    padding: Numbers = 0,
    dilation: Numbers = 1,
    name: str | None = None,
) -> Tensor:
    """The greatest value in each window of `x` (batch, size..., channels). `stride` defaults to `kernel`."""
    _check_tensors("max_pool", x=x)
    _check_image("max_pool", x)
    geometry = _geometry("max_pool", x, kernel, kernel if stride is None else stride, padding, dilation)
    return windows.pool(_image(x), geometry, ir.max, identity("max", x.dtype).value, label(name, "pool"))


def avg_pool(
    x: Tensor,
    kernel: Numbers,
    *,
    stride: Numbers | None = None,
    padding: Numbers = 0,
    name: str | None = None,
) -> Tensor:
    """The mean of each window, as for `max_pool`. Padding counts as zeros."""
    _check_floats("avg_pool", x=x)
    _check_image("avg_pool", x)
    geometry = _geometry("avg_pool", x, kernel, kernel if stride is None else stride, padding, 1)
    total, count = View.of(windows.pool(_image(x), geometry, ir.sum, 0, "pool")), prod(geometry.kernel)
    return total.compute(total.shape, lambda *i: total[i] / count, label(name, "mean"), labels="nhwc").tensor


def _view(tensor: Tensor | None) -> View | None:
    return None if tensor is None else View.of(tensor)


def _image(tensor: Tensor) -> View:
    return View.of(tensor, broadcasts=False)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def _check_tensors(layer: str, **tensors: Any) -> None:
    for role, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise Error(
                f"ms.{layer}'s {role} is a whole tensor from ms.placeholder or ms.compute, "
                f"not a {type(tensor).__module__}.{type(tensor).__name__}."
            )


def _check_floats(layer: str, **tensors: Any) -> None:
    _check_tensors(layer, **tensors)
    for role, tensor in tensors.items():
        if not is_float(tensor.dtype):
            raise Error(
                f"ms.{layer} is defined for floats, but its {role} is {tensor}. Convert it first, as in "
                f'ms.compute({tensor.shape}, lambda *i: {tensor.name}[i].astype("float32")).'
            )


def _check_image(layer: str, x: Tensor) -> None:
    if x.ndim < 3:
        raise Error(
            f"ms.{layer} takes an image of shape (batch, size..., channels), but {x} has too few axes. "
            "Add axes of one element with ms.reshape."
        )


def _listed(given: Any, repeats: int = 1) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given] * repeats


def _axes(layer: str, x: Tensor, axis: Any) -> list[int]:
    given = _listed(axis)
    axes = {int(each) % x.ndim for each in given if is_extent(each, least=-x.ndim) and each < x.ndim}
    if not given or len(axes) < len(given):
        raise Error(
            f"ms.{layer} cannot run along axis={axis!r} of {x}, which has {x.ndim} axes. Give the position "
            "of one axis, or of several different ones; -1 is the last."
        )
    return sorted(axes)


def _geometry(layer: str, x: Tensor, *numbers: Any) -> windows.Geometry:
    rank, checked = x.ndim - 2, []
    for role, given in zip(windows.Geometry._fields, numbers, strict=True):
        each, least = _listed(given, rank), int(role != "padding")
        if len(each) != rank or not all(is_extent(number, least) for number in each):
            raise Error(
                f"ms.{layer}'s {role} is a whole number from {least} up, or one for each of the sizes "
                f"{x.shape[1:-1]}, not {given!r}."
            )
        checked.append([int(number) for number in each])
    return windows.Geometry(*checked)
