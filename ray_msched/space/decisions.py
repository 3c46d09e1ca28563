"""The decisions that lie one step from a given one. Mutators and coordinate descent both move by these."""

from __future__ import annotations

from itertools import permutations

from ray_msched.ir.dag import ComputeDAG
from ray_msched.schedule import Schedule, Trace
from ray_msched.schedule.sampling import Decision, Factors, compute_locations, divisors


def nearby_decisions(dag: ComputeDAG, trace: Trace, position: int) -> list[Decision]:
    instruction, current = trace.instructions[position], trace.decisions[position]
    options: list[Decision]
    if instruction.kind == "sample_categorical":
        weights = instruction.attrs["probs"] or [1] * len(instruction.attrs["candidates"])
        options = [index for index, weight in enumerate(weights) if weight]
    elif not isinstance(current, tuple):
        sch = Schedule(dag)
        Trace(trace.instructions[:position], trace.decisions).apply_to_schedule(sch, repair=True)
        options = list(compute_locations(sch.state, sch.get(instruction.inputs[0])))
    elif instruction.kind == "sample_order":
        options = [_moved(current, source, place) for source, place in permutations(range(len(current)), 2)]
    else:
        options = _resized(current) if instruction.kind == "sample_tile" else _refactored(current)
        cap = instruction.attrs.get("max_innermost_factor")
        options = [each for each in options if cap is None or (isinstance(each, tuple) and each[-1] <= cap)]
    return [option for option in dict.fromkeys(options) if option != current]


def _moved(order: Factors, source: int, place: int) -> Factors:
    rest = [*order[:source], *order[source + 1 :]]
    return (*rest[:place], order[source], *rest[place:])


def _refactored(factors: Factors) -> list[Decision]:
    """Each way to move a divisor from one factor to another."""
    options: list[Decision] = []
    for source, place in permutations(range(len(factors)), 2):
        for divisor in divisors(factors[source])[1:]:
            changed = list(factors)
            changed[source] //= divisor
            changed[place] *= divisor
            options.append(tuple(changed))
    return options


def _resized(factors: Factors) -> list[Decision]:
    """One level's tiles a little or twice larger or smaller, or at either extreme."""
    options: list[Decision] = []
    for level in range(1, len(factors)):
        count, size = factors[level - 1 : level + 1]
        covered = count * size
        counts = (count - 1, count + 1, count // 2, count * 2, 1, 2)
        for wanted in (*(-(-covered // each) for each in counts if each), size - 1, size + 1, 1):
            tiles = -(-covered // max(wanted, 1))
            options.append((*factors[: level - 1], tiles, -(-covered // tiles), *factors[level + 1 :]))
    return options
