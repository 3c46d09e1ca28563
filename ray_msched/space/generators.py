"""The ways to make design spaces: from rules, from a function, or from other generators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from ray_msched.errors import Error
from ray_msched.ir.dag import ComputeDAG
from ray_msched.schedule import Schedule
from ray_msched.space.protocols import (
    GeneratorContext,
    ScheduleFunction,
    ScheduleRule,
    SpaceGenerator,
    UsesContext,
)
from ray_msched.space.variants import ORIGINAL, Variant, promising

# Forking copies a schedule, so a long DAG keeps fewer forks than `max_spaces`.
_STAGES_IN_ALL_SPACES = 400


class PostOrderApply(UsesContext):
    """Applies the context's rules, one after another, to every stage from the outputs back.

    Forks multiply, so at most `max_spaces` are kept at each step: the first, and a random choice.
    Each of the workload's promising variants has that many of its own.
    """

    context: GeneratorContext

    def __init__(self, max_spaces: int = 24) -> None:
        self.max_spaces = max_spaces

    def generate_design_space(self, dag: ComputeDAG) -> list[Schedule]:
        variants = promising(self.context.variants()) if dag is self.context.dag else [Variant(ORIGINAL, dag)]
        return [sch for variant in variants for sch in self._spaces_of(dag, variant)]

    def _spaces_of(self, dag: ComputeDAG, variant: Variant) -> list[Schedule]:
        spaces = [Schedule(dag, self.context.rng)]
        if variant.name != ORIGINAL:
            spaces[0].use_variant(variant.dag, variant.name)
        for rule in self.context.rules:
            limit = max(1, min(self.max_spaces, _STAGES_IN_ALL_SPACES // max(1, len(spaces[0].state.stages))))
            # Each space has its own stages to visit, by the numbers that hold in all of its copies.
            pending = [(sch, _stage_numbers(sch)) for sch in spaces]
            for step in range(1, 1 + max(len(numbers) for _, numbers in pending)):
                pending = [
                    (fork, numbers)
                    for sch, numbers in pending
                    for fork in (self._apply(rule, sch, numbers[-step]) if step <= len(numbers) else [sch])
                ]
                if not pending:
                    raise Error(
                        f"the rule {type(rule).__name__} left no schedule. Return [sch] to change nothing."
                    )
                if len(pending) > limit:
                    pending = [pending[0], *self.context.rng.sample(pending[1:], limit - 1)]
            spaces = [sch for sch, _ in pending]
        return spaces

    def _apply(self, rule: ScheduleRule, sch: Schedule, number: int) -> Sequence[Schedule]:
        if sch.state.created[number].is_inlined:
            return [sch]
        name, stage = type(rule).__name__, sch.get_stage(number)
        steps = sch.step_count
        try:
            forks = rule.apply(sch, stage)
        except Exception as error:
            self.context.note_failure(name, error)
            raise Error(f"the rule {name} failed on the stage {sch.get(stage)}: {error!r}") from error
        if not isinstance(forks, list | tuple) or not all(isinstance(fork, Schedule) for fork in forks):
            raise Error(f"the rule {name} returned {forks!r}. Return a list of schedules, such as [sch].")
        if len(set(map(id, forks))) < len(forks):
            raise Error(f"the rule {name} returned one schedule twice. Make each fork with sch.copy().")
        if any(has_changed(fork, steps) for fork in forks):
            outcome = "applied"
        else:
            outcome = "duplicate" if len(forks) > 1 else "no_effect" if forks else "rejected"
        self.context.tally[name, outcome] += 1
        return forks


def has_changed(sch: Schedule, steps: int) -> bool:
    """Whether any step after the first `steps` did more than look something up or draw a number."""
    return sch.step_count > steps and any(
        not step.kind.startswith(("get_", "sample_")) for step in sch.trace.instructions[steps:]
    )


def _stage_numbers(sch: Schedule) -> list[int]:
    numbers = {stage: number for number, stage in enumerate(sch.state.created)}
    return [numbers[stage] for stage in sch.state.stages]


class ScheduleFn(UsesContext):
    """A function that schedules by hand: it edits its argument, or returns one schedule or several."""

    def __init__(self, function: ScheduleFunction) -> None:
        self.function = function

    def generate_design_space(self, dag: ComputeDAG) -> list[Schedule]:
        sch = Schedule(dag, self.context.rng)
        result = self.function(sch)
        if result is None or isinstance(result, Schedule):
            return [result or sch]
        if not isinstance(result, list | tuple):
            raise Error(
                f"a schedule function returned {result!r}. Return None, a Schedule or a list of them."
            )
        return list(result)


def as_generator(space: SpaceGenerator | ScheduleFunction) -> SpaceGenerator:
    if hasattr(space, "generate_design_space") or not callable(space):
        return cast(SpaceGenerator, space)
    return ScheduleFn(space)


class Union:
    """The design spaces of several generators together."""

    def __init__(self, generators: Sequence[SpaceGenerator | ScheduleFunction]) -> None:
        self.generators = [as_generator(each) for each in generators]

    def initialize(self, context: GeneratorContext) -> None:
        self.generators = [context.adopt(each, "generate_design_space") for each in self.generators]

    def generate_design_space(self, dag: ComputeDAG) -> list[Schedule]:
        return [sch for generator in self.generators for sch in generator.generate_design_space(dag)]
