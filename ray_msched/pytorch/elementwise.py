"""ATen's elementwise operators, and those that make a tensor from numbers, as expressions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from ray_msched import ir
from ray_msched.ir import Expr
from ray_msched.ir.dtypes import HALF_FLOATS, dtype_name, is_float
from ray_msched.ir.promotion import COMPARISONS, as_expr
from ray_msched.operators.common import ACTIVATIONS
from ray_msched.operators.layers.view import View
from ray_msched.pytorch.importer import Importer, dtype_of, is_number, order_of
from ray_msched.pytorch.symbols import Unsupported

_BITS = ("logical", "bitwise")
_MASK_ARGUMENTS = {"where": 0, "masked_fill": 1}
# By operator: the number that fills the result, or its position among the arguments.
_FILLS = {"zeros": 0.0, "ones": 1.0, "empty": 0.0, "zero": 0.0, "scalar_tensor": 0, "full": 1, "fill": 1}
_FILLS |= {f"{name}_like": _FILLS[name] for name in ("zeros", "ones", "empty", "full")}
_FILLS |= {"new_zeros": 0.0, "new_ones": 1.0, "new_empty": 0.0, "new_full": 2, "copy": 1}
FACTORIES = (*_FILLS, "arange")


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
    if rounding_mode == "trunc":
        return _truncated(x / y) if is_float((x + y).dtype) else _sign(x) * _sign(y) * (abs(x) // abs(y))
    return x // y if rounding_mode else x / y


def _truncated(x: Expr) -> Expr:
    return ir.where(x < 0, -ir.floor(-x), ir.floor(x))


def _sign(x: Any) -> Any:
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype) if isinstance(x, Expr) else (x > 0) - (x < 0)


def _near_zero(x: Expr, series: Expr, elsewhere: Expr) -> Expr:
    """Where the plain formula would cancel, four terms of the series are as good as float32."""
    if x.dtype != "float32":
        raise Unsupported(f"it is not imported for {x.dtype}")
    return ir.where(ir.abs(x) < 0.03, series, elsewhere)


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
    **{name: getattr(operator, name) for name in COMPARISONS},
    **{f"{kind}_{name}": getattr(operator, f"__{name}__") for kind in _BITS for name in ("and", "or", "xor")},
    **{f"{kind}_not": operator.invert for kind in _BITS},
    **dict.fromkeys(("_to_copy", "prims.convert_element_type.default"), lambda x, *_, **__: x),
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "where": ir.where,
    "masked_fill": lambda x, mask, value: ir.where(mask, value, x),
    "floor": ir.floor,
    "ceil": lambda x: -ir.floor(-x),
    "round": lambda x: ir.round(x),
    "trunc": _truncated,
    "sign": _sign,
    "remainder": operator.mod,
    "floor_divide": operator.floordiv,
    "isnan": lambda x: x != x,
    "expm1": lambda x: _near_zero(x, x * (1 + x * (1 / 2 + x * (1 / 6 + x / 24))), ir.exp(x) - 1),
    "log1p": lambda x: _near_zero(x, x * (1 - x * (1 / 2 - x * (1 / 3 - x / 4))), ir.log(1 + x)),
}


def elementwise(importer: Importer, node: Node, name: str) -> View:
    """The result is laid out as the first whole operand, and the subgraph's own come first."""
    inputs = [each for each in node.all_input_nodes if not is_number(each)]
    shapes = {each: importer.shape(each) for each in inputs}
    shape, dtype = importer.shape(node), _working_type(node, name)
    whole = sorted(
        (each for each in inputs if shapes[each] == shape), key=lambda each: each not in importer.values
    )
    order = importer.layout(whole[0] if whole and not node.kwargs.get("memory_format") else node)
    laid = {
        each: importer.read(each, order if each in whole and importer.is_free(each) else None)
        for each in inputs
    }

    def element(*i: Expr) -> Expr:
        def at(argument: Any, position: int = -1) -> Any:
            value = (
                laid[argument][i]
                if isinstance(argument, Node) and argument in laid
                else importer.number(argument)
            )
            if name.startswith("logical"):
                return value != 0
            return (
                value.astype(dtype)
                if isinstance(value, Expr) and position != _MASK_ARGUMENTS.get(name)
                else value
            )

        named = {key: at(value) for key, value in node.kwargs.items()}
        return FUNCTIONS[name](*(at(each, position) for position, each in enumerate(node.args)), **named)

    return importer.compute(shape, order, element, name)


def _working_type(node: Node, name: str) -> str:
    dtype = dtype_of(node)
    if name in (*COMPARISONS, "isnan"):
        examples: list[Any] = [each.meta["val"] if isinstance(each, Node) else each for each in node.args]
        first, last = (0 if isinstance(each, torch.SymInt) else each for each in (examples[0], examples[-1]))
        return dtype_name(torch.result_type(first, last))  # a number is rounded to a 16-bit float's type
    return "float32" if dtype in HALF_FLOATS else dtype


def made(importer: Importer, node: Node, name: str) -> View:
    """A tensor that takes only its shape from any other, or that counts."""
    shape, dtype = importer.shape(node), dtype_of(node)
    if name == "arange":
        start, _, step = map(
            importer.number, (0, 0, 1) if len(node.args) == 1 else (node.args[0], 0, *node.args[2:], 1)[:3]
        )
        return importer.compute(shape, (0,), lambda i: (i * step + start).astype(dtype), name)
    fill = node.args[place] if isinstance(place := _FILLS[name], int) else place
    if isinstance(fill, Node) and not is_number(fill):
        source = importer.stored(fill)
        order = source.order if len(source.order) == len(shape) else order_of(node)
        return importer.compute(shape, order, lambda *i: source[i].astype(dtype), name)
    return importer.compute(
        shape, order_of(node), lambda *_: as_expr(importer.number(fill)).astype(dtype), name
    )
