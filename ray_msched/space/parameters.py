"""A space's decisions as typed parameters, for optimisers that know nothing of traces."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Protocol, Self

from ray_msched.errors import Error
from ray_msched.schedule import Instruction, Schedule, Trace
from ray_msched.schedule.sampling import Decision
from ray_msched.space.decisions import nearby_decisions
from ray_msched.space.protocols import PartContext

DESIGN_SPACE = "design_space"

_SAMPLES = 48  # of each design space, which show the extents that its loops can have
_COUNTED_EXACTLY = 2000

# For each design space, and each of its decisions by position, the values that it may take.
Grid = list[dict[int, list[Decision]]]


class _Space(PartContext, Protocol):
    """A TuneContext."""

    def design_spaces(self) -> list[Trace]: ...
    def grid(self) -> Grid: ...
    def fork(self, seed: int) -> Self: ...
    def sample(self, spaces: Sequence[Trace] | None = None) -> Schedule | None: ...
    def realize(self, trace: Trace) -> Schedule | None: ...


@dataclass(frozen=True)
class Parameter:
    """`kind` is "ordinal" if neighbouring values give similar schedules, and otherwise "categorical"."""

    name: str
    kind: str
    values: tuple[Decision, ...]
    design_space: int | None = None
    """The value of the parameter `design_space` for which this one counts."""


class Parameters:
    """Choose `design_space`, and then a value for each of `of(design_space)`."""

    def __init__(self, context: _Space) -> None:
        self._context, self._spaces, self._grid = context, context.design_spaces(), context.grid()
        self.design_space = Parameter(DESIGN_SPACE, "categorical", tuple(range(len(self._spaces))))

    def of(self, design_space: int) -> list[Parameter]:
        return [parameter for parameter, _ in self._decisions[design_space].values()]

    def __iter__(self) -> Iterator[Parameter]:
        return itertools.chain([self.design_space], *map(self.of, range(len(self._spaces))))

    def realize(self, values: Mapping[str, Decision]) -> Schedule | None:
        """The schedule, with values that do not fit each other repaired; None if a postproc rejects it."""
        number = self.design_space.values.index(_chosen(self.design_space, values))
        decisions = {
            position: options[parameter.values.index(_chosen(parameter, values))]
            for position, (parameter, options) in self._decisions[number].items()
        }
        return self._context.realize(Trace(self._spaces[number].instructions, decisions))

    @property
    def combinations(self) -> int:
        """More than the space has schedules, since several are repaired to one."""
        return sum(prod(map(len, space.values())) for space in self._grid)

    def count_schedules(self) -> int | None:
        """None if there are too many to count."""
        if self.combinations > _COUNTED_EXACTLY:
            return None
        traces = (each for pair in zip(self._spaces, self._grid, strict=True) for each in traces_of(*pair))
        return len({sch.fingerprint() for sch in filter(None, map(self._context.realize, traces))})

    @cached_property
    def _decisions(self) -> list[dict[int, tuple[Parameter, list[Decision]]]]:
        found = []
        for number, (space, grid) in enumerate(zip(self._spaces, self._grid, strict=True)):
            names = dict(zip(sorted(space.decisions), space.named_decisions(), strict=True))
            own = {}
            for position, options in grid.items():
                step = space.instructions[position]
                values = tuple(value_of(step, option) for option in options)
                is_ordinal = all(isinstance(value, int) for value in values)
                kind = "ordinal" if is_ordinal else "categorical"
                own[position] = Parameter(f"{number}.{names[position]}", kind, values, number), options
            found.append(own)
        return found


def survey_grid(context: _Space) -> Grid:
    """The values that samples take, and those one step from them."""
    context, grid = context.fork(0), []
    for space in context.design_spaces():
        found: dict[int, set[Decision]] = {at: {decision} for at, decision in space.decisions.items()}
        for sch in filter(None, (context.sample([space]) for _ in range(_SAMPLES * bool(found)))):
            trace = sch.trace
            for at, options in found.items():
                options.add(trace.decisions[at])
                if space.instructions[at].kind != "sample_compute_location":  # whose neighbours take a replay
                    options.update(nearby_decisions(context.dag, trace, at))
        grid.append({at: in_order(space.instructions[at], options) for at, options in sorted(found.items())})
    return grid


def in_order(step: Instruction, options: set[Decision] | Sequence[Decision]) -> list[Decision]:
    """Without repeats: a tile's outermost factor follows from the others."""
    distinct = {value_of(step, option): option for option in sorted(options)}
    return [distinct[value] for value in sorted(distinct)]


def traces_of(space: Trace, grid: Mapping[int, Sequence[Decision]]) -> Iterator[Trace]:
    for point in itertools.product(*grid.values()):
        yield Trace(space.instructions, dict(zip(grid, point, strict=True)))


def value_of(step: Instruction, decision: Decision) -> Decision:
    if step.kind == "sample_categorical":
        return step.attrs["candidates"][decision]
    if isinstance(decision, tuple) and step.kind != "sample_order":
        return decision[1] if len(decision) == 2 else decision[1:]
    return decision


def _chosen(parameter: Parameter, values: Mapping[str, Decision]) -> Decision:
    value = values.get(parameter.name, parameter.values[0] if len(parameter.values) == 1 else None)
    if value is None or value not in parameter.values:
        raise Error(f"The parameter {parameter.name} is {value!r}. Give it one of {list(parameter.values)}.")
    return value
