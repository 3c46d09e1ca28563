"""A workload's variants: what its rewrites make of it, with the arithmetic that each needs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ray_msched.errors import Error
from ray_msched.ir.bands import timed_points
from ray_msched.ir.dag import ComputeDAG
from ray_msched.ir.flops import flop_count
from ray_msched.ir.reference import Expected, expect
from ray_msched.ir.reference.inputs import RANDOM, Case, badly_scaled_cases, draw_case
from ray_msched.ir.rewrites import Rewrite
from ray_msched.ir.tensor import Tensor
from ray_msched.schedule import Schedule
from ray_msched.schedule.primitives.variants import signature
from ray_msched.schedule.state import State
from ray_msched.space.patterns import density_of, volume

ORIGINAL = "original"
USUAL_TOLERANCE = 1e-4

_MOST_VARIANTS = 12
_HOPELESS = 6  # times the least arithmetic
_MUCH_CHEAPER = 1.6
_MARGIN = 2  # for the rounding inside a kernel's stages, which the check does not see


@dataclass(frozen=True, eq=False)
class Variant:
    name: str
    dag: ComputeDAG
    fault: str | None = None
    """Why it was dropped, if it was."""

    @functools.cached_property
    def arithmetic(self) -> float:
        return arithmetic_of(Schedule(self.dag).state)


def variants_of(dag: ComputeDAG, rewrites: Sequence[Rewrite], checks: bool = True) -> list[Variant]:
    """Each rewrite applies to all that the earlier ones made.

    Those that miss come last, with their faults.
    """
    found, dropped = [Variant(ORIGINAL, dag)], []
    cases = functools.cache(lambda: _cases(_as_checked(dag)))
    for rewrite in rewrites:
        kept = []
        for earlier in found:
            made = _applied(rewrite, earlier, dag)
            if checks and not getattr(rewrite, "is_proven", False):
                made = [Variant(each.name, each.dag, _fault(each.dag, dag, cases)) for each in made]
            dropped += [each for each in made if each.fault]
            made = [each for each in made if not each.fault]
            kept += made if made and getattr(rewrite, "always_pays", False) else [earlier, *made]
        found = list({each.dag.structural_hash: each for each in reversed(kept)}.values())[::-1][
            :_MOST_VARIANTS
        ]
    return found + dropped


def promising(variants: Sequence[Variant]) -> list[Variant]:
    sound = [each for each in variants if not each.fault]
    if len(sound) == 1:
        return sound
    least = min(each.arithmetic for each in sound)
    return [each for each in sound if each.arithmetic <= _HOPELESS * least]


def tolerance_hint(dag: ComputeDAG, rewrites: Sequence[Rewrite]) -> str | None:
    """One line, if a tolerance would allow a much cheaper form."""
    if dag.tolerance:
        return None
    now, then = (
        min(variants_of(each, rewrites, checks=False), key=lambda variant: variant.arithmetic)
        for each in (dag, dag.with_tolerance(USUAL_TOLERANCE))
    )
    if not 0 < _MUCH_CHEAPER * then.arithmetic <= now.arithmetic:
        return None
    saving = now.arithmetic / then.arithmetic
    return f"With tolerance=1e-4, {then.name} would need {saving:.3g} times less arithmetic."


def arithmetic_of(state: State) -> float:
    """The operations of a call, without those that are skipped or done once for constants."""
    total, constants = 0.0, state.constant_stages()
    for stage in (stage for stage in state.stages if stage not in constants):
        definition = stage.definition
        term = definition.value.args[1] if definition.scattered_axis else definition.guarded_term[1]
        each = flop_count(Tensor("", (), stage.tensor.dtype, (), term)) + stage.is_reduction
        total += each * volume(definition.all_axes) * density_of(definition)
    return total


def _applied(rewrite: Rewrite, earlier: Variant, original: ComputeDAG) -> list[Variant]:
    name = type(rewrite).__name__
    try:
        made: Any = rewrite.apply(earlier.dag)
    except Exception as error:
        raise Error(f"the rewrite {name} failed: {error!r}") from error
    if not isinstance(made, list | tuple) or not all(isinstance(each, ComputeDAG) for each in made):
        raise Error(
            f"the rewrite {name} returned {made!r}. Return a list of ComputeDAGs, which may be empty."
        )
    if any(signature(each) != signature(original) for each in made):
        raise Error(f"the rewrite {name} changed the inputs or outputs. Keep their order, shapes and types.")
    prefix = "" if earlier.name == ORIGINAL else f"{earlier.name}+"
    labels = [each.name if len(each.name) <= 16 and each.name != earlier.dag.name else "" for each in made]
    labels = labels if len(set(labels)) == len(made) else list(map(str, range(len(made))))
    return [
        Variant(
            f"{prefix}{name}({label})" if label else prefix + name, each.with_tolerance(original.tolerance)
        )
        for each, label in zip(made, labels, strict=True)
    ]


def _as_checked(dag: ComputeDAG) -> ComputeDAG:
    return dag.at(timed_points(dag)[0]) if dag.sizes else dag


def _cases(dag: ComputeDAG) -> list[Case]:
    return [draw_case(dag, "random inputs", RANDOM, 0), *badly_scaled_cases(dag, 0)]


_FAULTS: dict[tuple[str, str], str | None] = {}


def _fault(variant: ComputeDAG, original: ComputeDAG, cases: Callable[[], list[Case]]) -> str | None:
    key = original.structural_hash, variant.structural_hash
    if key not in _FAULTS:
        _FAULTS[key] = next(filter(None, (_miss(_as_checked(variant), case) for case in cases())), None)
    return _FAULTS[key]


def _miss(variant: ComputeDAG, case: Case) -> str | None:
    try:
        results = expect(variant, case.inputs, rounds_tensors=True)
    except Error as error:
        return f"on {case.name}, {error}"
    for result, wanted in zip(results, case.expected, strict=True):
        bound = wanted.tolerance / (_MARGIN if variant.tolerance else 1)
        if fault := Expected(wanted.value, bound, wanted.name).mismatch(result.value):
            return f"on {case.name}, {fault}"
    return None
