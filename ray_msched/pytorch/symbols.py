"""torch's symbolic integers: as a subgraph's sizes, and as C."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from ray_msched import ir
from ray_msched.ir.sizes import Extent, index_of

Formula: TypeAlias = Any  # a sympy expression
Ranges: TypeAlias = Mapping[Any, tuple[int, int]]  # by symbol, both ends included

_IN_PYTHON = {
    "Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv,
    "IntTrueDiv": operator.truediv, "FloatTrueDiv": operator.truediv,
}  # fmt: skip
_IN_C = {
    "Add": "({} + {})", "Mul": "({} * {})", "FloorDiv": "ms_floor_div({}, {})", "CleanDiv": "({} / {})",
    "Mod": "ms_floor_mod({}, {})", "PythonMod": "ms_floor_mod({}, {})", "Min": "ms_least({}, {})",
    "Max": "-ms_least(-({}), -({}))",
}  # fmt: skip
C_HELPERS = """\
static inline int64_t ms_floor_div(int64_t a, int64_t b) { return a / b - (a % b && (a < 0) != (b < 0)); }
static inline int64_t ms_floor_mod(int64_t a, int64_t b) { return a - b * ms_floor_div(a, b); }
static inline int64_t ms_least(int64_t a, int64_t b) { return a < b ? a : b; }"""


class Unsupported(Exception):
    """Why a node stays with PyTorch."""


def formula_of(value: Any) -> Formula:
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return value.node.expr if is_symbolic else sympy.sympify(value)


def sample_of(value: Any) -> Any:
    """A value that it may have, at which no symbolic extent is 1, so that layouts can be worked out."""
    if not isinstance(value, torch.SymInt):
        return value
    formula = formula_of(value)
    known = value.node.shape_env.backed_var_to_val
    return int(formula.subs({each: known.get(each, 2) for each in formula.free_symbols}))


def bounds_of(formula: Formula, ranges: Ranges) -> tuple[int, int]:
    if not formula.free_symbols <= ranges.keys():
        raise Unsupported("its shape varies without a known bound")
    found = bound_sympy(formula, {each: ValueRanges(*ranges[each]) for each in formula.free_symbols})
    return int(found.lower), int(found.upper)


def holds_throughout(test: Formula, ranges: Ranges) -> bool:
    """Near the bounds and between them. Like torch, it takes a size of 1 to behave as larger ones do."""
    if not test.free_symbols <= ranges.keys():
        return False
    symbols = list(test.free_symbols)
    spans = [range(min(max(low, 2), high), high + 1) for low, high in map(ranges.__getitem__, symbols)]
    samples = [{*each[:4], *each[:: len(each) // 7 + 1], each[-1]} for each in spans]
    return all(test.subs(zip(symbols, point, strict=True)) for point in itertools.product(*samples))


def evaluator(formulas: Sequence[Formula], symbols: Sequence[Formula]) -> Callable[..., tuple[int, ...]]:
    """From the symbols' values to the formulas'."""

    @functools.lru_cache(4096)
    def evaluate(*values: int) -> tuple[int, ...]:
        return tuple(int(each.subs(zip(symbols, values, strict=True))) for each in formulas)

    return evaluate


def in_c(formula: Formula, variables: Mapping[Any, str]) -> str:
    if formula.is_Integer or formula in variables:
        return variables.get(formula) or f"INT64_C({formula})"
    if formula.is_Pow and formula.exp.is_Integer and formula.exp > 0:
        return f"({' * '.join([in_c(formula.base, variables)] * int(formula.exp))})"
    if (template := _IN_C.get(type(formula).__name__)) is None:
        raise Unsupported(f"the extent {formula} is not imported")
    return functools.reduce(template.format, (in_c(each, variables) for each in formula.args))


class Sizes:
    """One subgraph's. An extent that its other sizes cannot express becomes a size of its own."""

    def __init__(self, ranges: Ranges) -> None:
        self._ranges = ranges
        self._known: dict[Formula, Any] = {each: low for each, (low, high) in ranges.items() if low == high}
        self.formulas: dict[str, Formula] = {}
        """By the size's name."""

    def extent(self, value: Any) -> Any:
        formula = formula_of(value)
        if (found := self.expressed(formula)) is None:
            unknown = [each for each in formula.free_symbols if each not in self._known]
            is_linear = len(unknown) == 1 and formula.is_polynomial() and formula.diff(*unknown).is_Integer
            if is_linear and bounds_of(unknown[0], self._ranges)[0] >= 1:
                self._known[unknown[0]] = self.new(unknown[0], *self._ranges[unknown[0]])
                found = self.expressed(formula)
        if not isinstance(found, int) and (found is None or found.index is None or found.least < 1):
            low, high = bounds_of(formula, self._ranges)
            found = self._known[formula] = self.new(formula, max(low, 1), high)
        return found

    def new(self, formula: Formula, low: int, high: int, typical: list[int] | None = None) -> Any:
        self.formulas[name := f"n{len(self.formulas) or ''}"] = formula
        return ir.size(name, low, high, typical)

    def expressed(self, formula: Formula) -> Any:
        """In the sizes that there are so far; None if that cannot be done."""
        if formula.is_Number:
            return int(formula) if formula.is_Integer else float(formula)
        if formula in self._known:
            return self._known[formula]
        name, operands = type(formula).__name__, list(map(self.expressed, formula.args))
        if name not in (*_IN_PYTHON, "ToFloat") or any(each is None for each in operands):
            return None
        return operands[0] * 1.0 if name == "ToFloat" else functools.reduce(_IN_PYTHON[name], operands)

    def agrees(self, ours: Extent, traced: Any) -> bool:
        """Whether a result's extent is the traced one, which is then known as it. Spellings may differ."""
        formula = formula_of(traced)
        if isinstance(ours, int) and formula.is_Integer:
            return ours == formula
        symbols = formula.free_symbols.union(*(each.free_symbols for each in self.formulas.values()))
        for step in range(24):
            point = {
                each: low + (step * (2 * number + 1)) % (high - low + 1)
                for number, each in enumerate(sorted(symbols & self._ranges.keys(), key=str))
                for low, high in [self._ranges[each]]
            }
            values = {each: self.formulas[each.name].subs(point) for each in index_of(ours).sizes}
            if index_of(ours).at(values) != formula.subs(point):
                return False
        self._known[formula] = ours
        return True
