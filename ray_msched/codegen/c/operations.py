"""C for one operation on scalars or on vectors, with NumPy's result."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from math import isfinite, isnan
from typing import NamedTuple

import numpy as np

from ray_msched.codegen.c.library import HALVES, Library, mask_of, stored_as, worked_as
from ray_msched.ir import dtypes
from ray_msched.ir.promotion import COMPARISONS

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_EXACT = ("neg", "abs", "maximum", "minimum", "floor", "round")


class Operand(NamedTuple):
    """A C expression that needs no brackets. A vector of bools is a mask of type `mask`."""

    text: str
    dtype: str
    is_vector: bool = False
    mask: str = "int32"
    constant: bool | int | float | None = None


def literal(value: bool | int | float, dtype: str) -> Operand:
    suffix = "" if dtype == "float64" else "f"
    if dtype == "bool":
        text = str(int(value))
    elif not dtypes.is_float(dtype):
        digits = "INT64_MIN" if value == -(2**63) else f"{value}{'u' if value >= 2**63 else ''}"
        text = digits if dtype == "int32" and 0 <= value < 2**31 else f"(({dtype}_t){digits})"
    elif isfinite(value):
        text = str(float(value) if dtype == "float64" else np.float32(value)) + suffix
    else:
        text = f'__builtin_nan{suffix}("")' if isnan(value) else f"{'-' * (value < 0)}__builtin_inf{suffix}()"
    return Operand(f"({text})" if text[0] == "-" else text, dtype, constant=value)


class Operations:
    def __init__(self, library: Library, width: int) -> None:
        self.library = library
        self.width = width

    def type_of(self, operand: Operand) -> str:
        dtype = operand.mask if operand.is_vector and operand.dtype == "bool" else worked_as(operand.dtype)
        return self.library.type(dtype, self._lanes(operand.is_vector))

    def apply(self, op: str, args: Sequence[Operand], dtype: str) -> Operand:
        if op == "cast":
            return self._cast(args[0], dtype)
        if op == "where":
            return self._where(*args)
        if op == "nibble":
            return Operand(
                self._call(op, dtype, True, *(self.widened(each).text for each in args)), dtype, True
            )
        if args[0].dtype == "bool":
            return self._logical(op, args)
        is_vector = any(arg.is_vector for arg in args)
        if op in COMPARISONS:
            return self._compared(op, args, is_vector)
        result = Operand(self._arithmetic(op, args, is_vector), dtype, is_vector)
        return result if op in _EXACT else self._rounded(result)

    def widened(self, operand: Operand) -> Operand:
        """The operand in every lane."""
        if operand.is_vector:
            return operand
        if operand.dtype == "bool":
            return Operand(self._call("splat", operand.mask, True, f"-{operand.text}"), "bool", True)
        return Operand(self._call("splat", operand.dtype, True, operand.text), operand.dtype, True)

    def from_memory(self, text: str, dtype: str, is_vector: bool) -> Operand:
        if dtype == "bool":
            return self._compared("ne", [Operand(text, "uint8", is_vector), literal(0, "uint8")], is_vector)
        if dtype in HALVES:
            text = self._call(f"from_{dtype}", dtype, is_vector, text)
        return Operand(text, dtype, is_vector)

    def to_memory(self, operand: Operand) -> str:
        if operand.dtype in HALVES:
            return self._call(f"to_{operand.dtype}", operand.dtype, operand.is_vector, operand.text)
        return self._cast(operand, stored_as(operand.dtype)).text

    def folded(self, op: str, operand: Operand) -> Operand:
        """All lanes combined."""
        if operand.dtype == "bool":
            return Operand(f"({self._call(f'fold_{op}', operand.mask, True, operand.text)} != 0)", "bool")
        return Operand(self._call(f"fold_{op}", operand.dtype, True, operand.text), operand.dtype)

    def _arithmetic(self, op: str, args: Sequence[Operand], is_vector: bool) -> str:
        dtype, constant = args[0].dtype, args[-1].constant
        is_float = dtypes.is_float(dtype)
        if op in _INFIX or op in ("neg", "not"):
            # C's vector operators take a scalar of the element's type on either side.
            texts = [arg.text if is_float or not is_vector else self.widened(arg).text for arg in args]
            texts = texts if is_float else [self.library.wrapping(text, dtype) for text in texts]
            text = (
                f" {_INFIX[op]} ".join(texts) if op in _INFIX else f"{'-' if op == 'neg' else '~'}{texts[0]}"
            )
            return f"({text})" if is_float or is_vector else f"(({dtype}_t)({text}))"
        if (
            is_vector
            and is_float
            and op in ("maximum", "minimum")
            and constant is not None
            and not isnan(constant)
        ):
            # A NaN fails the comparison, and so passes through.
            beyond = self._compared("lt" if op == "maximum" else "gt", args, True)
            return self._where(beyond, args[1], args[0]).text
        if is_vector and op in ("shl", "shr") and constant in range(8 * dtypes.itemsize(dtype)):
            if op == "shr":
                return f"({args[0].text} >> {constant})"
            unsigned = self.library.type(f"u{mask_of(dtype)}", self.width)
            return f"(({self.type_of(args[0])})(({unsigned}){args[0].text} << {constant}))"
        return self._call(op, dtype, is_vector, *((self.widened(a) if is_vector else a).text for a in args))

    def _compared(self, op: str, args: Sequence[Operand], is_vector: bool) -> Operand:
        if not is_vector:
            return Operand(self._call(op, args[0].dtype, False, args[0].text, args[1].text), "bool")
        first, second = map(self.widened, args)
        text = self._call(op, first.dtype, True, first.text, second.text)
        return Operand(text, "bool", True, mask_of(first.dtype))

    def _logical(self, op: str, args: Sequence[Operand]) -> Operand:
        mask = next((arg.mask for arg in args if arg.is_vector), None)
        texts = [arg.text if mask is None else self._as_mask(arg, mask) for arg in args]
        text = texts[0] if op == "not" else f"({texts[0]} {_INFIX.get(op, '^')} {texts[1]})"
        if op in ("not", "eq"):
            text = f"({'!' if mask is None else '~'}{text})"
        return Operand(text, "bool", mask is not None, mask or "int32")

    def _where(self, test: Operand, first: Operand, second: Operand) -> Operand:
        dtype = first.dtype
        if not (test.is_vector or first.is_vector or second.is_vector):
            return Operand(f"({test.text} ? {first.text} : {second.text})", dtype)
        mask = test.mask if dtype == "bool" else mask_of(dtype)
        arms = [
            self._as_mask(arm, mask) if dtype == "bool" else self.widened(arm).text for arm in (first, second)
        ]
        if test.is_vector:
            text = self._call(
                "select", mask if dtype == "bool" else dtype, True, self._as_mask(test, mask), *arms
            )
        else:
            text = f"({test.text} ? {arms[0]} : {arms[1]})"
        return Operand(text, dtype, True, mask)

    def _cast(self, operand: Operand, dtype: str) -> Operand:
        if operand.dtype == dtype:
            return operand
        is_vector = operand.is_vector
        if dtype == "bool":
            return self._compared("ne", [operand, literal(0, operand.dtype)], is_vector)
        text, source = operand.text, worked_as(operand.dtype)
        if source == "bool" and is_vector:
            text = f"(-{text})"
        if source == "float64" and dtype in HALVES:
            text = self._call("narrow", source, is_vector, text)
        elif is_vector and source != "bool" and (steps := _conversions(source, worked_as(dtype))):
            for before, after in itertools.pairwise(steps):
                text = self._call(f"as_{after}", before, True, text)
        elif source != worked_as(dtype):
            wanted = self.library.type(worked_as(dtype), self._lanes(is_vector))
            text = f"__builtin_convertvector({text}, {wanted})" if is_vector else f"(({wanted}){text})"
        return self._rounded(Operand(text, dtype, is_vector))

    def _rounded(self, operand: Operand) -> Operand:
        if operand.dtype not in HALVES:
            return operand
        return self.from_memory(self.to_memory(operand), operand.dtype, operand.is_vector)

    def _as_mask(self, operand: Operand, mask: str) -> str:
        if not operand.is_vector:
            return self._call("splat", mask, True, f"-{operand.text}")
        if operand.mask == mask:
            return operand.text
        return f"__builtin_convertvector({operand.text}, {self.library.type(mask, self.width)})"

    def _call(self, name: str, dtype: str, is_vector: bool, *arguments: str) -> str:
        return (
            f"{self.library.helper(name, worked_as(dtype), self._lanes(is_vector))}({', '.join(arguments)})"
        )

    def _lanes(self, is_vector: bool) -> int:
        return self.width if is_vector else 1


def _conversions(source: str, wanted: str) -> list[str]:
    """The types on the way, if one end is a narrow integer. gcc makes slow code of the direct conversion."""
    is_narrow = [dtypes.itemsize(each) < 4 for each in (source, wanted)]
    if not any(is_narrow) or dtypes.itemsize(source) == dtypes.itemsize(wanted):
        return []
    return (
        [source, "int32", wanted] if dtypes.is_float(source) or dtypes.is_float(wanted) else [source, wanted]
    )
