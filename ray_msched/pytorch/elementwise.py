"""ATen's elementwise operators and reshapes, as expressions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from ray_msched import ir
from ray_msched.ir import Expr
from ray_msched.operators.common import ACTIVATIONS
from ray_msched.operators.layers.view import View
from ray_msched.pytorch.importer import Importer, Unsupported, shape_of

RESHAPES = ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze")


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "none":
        return ACTIVATIONS["gelu"](x)
    return 0.5 * x * (1 + ir.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _clamp(x: Expr, min: Any = None, max: Any = None) -> Expr:
    x = x if min is None else ir.maximum(x, min)
    return x if max is None else ir.minimum(x, max)


def _scaled(x: Any, alpha: float) -> Any:
    return x if alpha == 1 else x * alpha


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Expr:
    if rounding_mode:
        raise Unsupported("a division that rounds")
    return x / y


def _power(x: Any, y: Any) -> Expr:
    # torch takes these two as roots, which differ from pow at -0 and at minus infinity.
    if isinstance(y, float) and abs(y) == 0.5:
        return ir.sqrt(x) if y > 0 else 1 / ir.sqrt(x)
    return ir.pow(x, y)


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: ACTIVATIONS[name] for name in ("relu", "silu", "sigmoid", "tanh")},
    **{
        name: getattr(ir, name)
        for name in ("exp", "log", "sqrt", "erf", "abs", "sin", "cos", "maximum", "minimum")
    },
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha=1: y - _scaled(x, alpha),
    "mul": lambda x, y: x * y,
    "div": _divide,
    "pow": _power,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / ir.sqrt(x),
    "gelu": _gelu,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) / 6,
    "leaky_relu": lambda x, negative_slope=0.01: ir.where(x > 0, x, x * negative_slope),
    "clone": lambda x, memory_format=None: x,
}


def elementwise(importer: Importer, node: Node, name: str) -> View:
    """The result is laid out as the first whole operand, and the subgraph's own come first."""
    shape, inputs = shape_of(node), node.all_input_nodes
    whole = sorted(
        (each for each in inputs if shape_of(each) == shape), key=lambda each: each not in importer.values
    )
    order = importer.layout(whole[0] if whole and not node.kwargs.get("memory_format") else node)
    laid = {
        each: importer.read(each, order if each in whole and importer.is_free(each) else None)
        for each in inputs
    }

    def element(*i: Expr) -> Expr:
        def at(argument: Any) -> Any:
            return laid[argument][i] if isinstance(argument, Node) else argument

        return FUNCTIONS[name](*map(at, node.args), **{key: at(value) for key, value in node.kwargs.items()})

    return importer.compute(shape, order, element, name)


def reshaped(importer: Importer, node: Node, name: str) -> View:
    (source,) = node.all_input_nodes
    laid, shape = importer.read(source), shape_of(node)
    if laid.order != tuple(range(len(laid.order))):
        laid = importer.compute(laid.shape, tuple(range(len(laid.order))), lambda *i: laid[i], "in_order")
    importer.tensors.append(ir.reshape(laid.tensor, shape))
    return View(importer.tensors[-1], tuple(range(len(shape))))
