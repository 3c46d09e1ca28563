"""One tuning task's space: a workload, a target, and the parts that make candidates for them."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from numbers import Real
from random import Random
from typing import Any

from ray_msched.errors import Error, IllegalStep
from ray_msched.ir.dag import ComputeDAG
from ray_msched.ir.rewrites import Rewrite
from ray_msched.schedule import Schedule, Trace
from ray_msched.schedule.sampling import Decision
from ray_msched.space.decisions import nearby_decisions
from ray_msched.space.generators import PostOrderApply, as_generator, has_changed
from ray_msched.space.parameters import Grid, Parameters, survey_grid
from ray_msched.space.presets import defaults
from ray_msched.space.protocols import Mutator, Postproc, ScheduleFunction, ScheduleRule, SpaceGenerator
from ray_msched.space.variants import Variant, variants_of
from ray_msched.target import Target, resolve_target

_MOST_DRAWN = 32


class TuneContext:
    """Samples, mutates and finishes candidates. None, for any part, means the default for the target.

    A mutator or postproc that raises costs one candidate, not the run: it is counted in `tally`, under
    `(class name, outcome)`, and described in `last_error`.
    """

    def __init__(
        self,
        dag: ComputeDAG,
        target: Target | str | None = None,
        *,
        space: SpaceGenerator | ScheduleFunction | None = None,
        rules: Sequence[ScheduleRule] | None = None,
        mutators: Sequence[Mutator] | None = None,
        postprocs: Sequence[Postproc] | None = None,
        seed: int = 0,
        rewrites: Sequence[Rewrite] | None = None,
    ) -> None:
        if not isinstance(dag, ComputeDAG):
            raise Error(f"a TuneContext needs a ComputeDAG, not {dag!r}. For a name, pass ms.workload(name).")
        self.dag = dag
        self.target = target if isinstance(target, Target) else resolve_target(target)
        self.rng = Random(seed)
        self.tally: Counter[tuple[str, str]] = Counter()
        self.errors: dict[str, str] = {}
        self.last_error: str | None = None
        self._given: dict[str, Any] = {
            "space": space,
            "rules": rules,
            "mutators": mutators,
            "postprocs": postprocs,
            "rewrites": rewrites,
        }
        self._spaces: list[Trace] | None = None
        standard = defaults(self.target)
        self.rules: list[ScheduleRule] = self._adopt_all("rules", standard.rules)
        self.mutators: list[Mutator] = self._adopt_all("mutators", standard.mutators)
        self.postprocs: list[Postproc] = self._adopt_all("postprocs", standard.postprocs)
        self.rewrites: list[Rewrite] = self._adopt_all("rewrites", standard.rewrites)
        self._variants: list[Variant] | None = None
        self._weights = [_weight(mutator) for mutator in self.mutators]
        generator = PostOrderApply() if space is None else as_generator(space)
        self.space: SpaceGenerator = self.adopt(generator, "generate_design_space")

    def adopt(self, part: Any, method: str) -> Any:
        """The part, ready for use in this context."""
        if isinstance(part, type) or not callable(getattr(part, method, None)):
            raise Error(f"{part!r} cannot be used here: pass an instance of a class that has `{method}`.")
        if hasattr(part, "initialize"):
            name = type(part).__name__
            try:
                part = part.clone() if hasattr(part, "clone") else copy.copy(part)
                part.initialize(self)
            except Error:
                raise
            except Exception as error:
                raise Error(f"{name} could not be copied and initialised: {error!r}") from error
        return part

    def _adopt_all(self, kind: str, standard: Sequence[Any]) -> list[Any]:
        given = self._given[kind]
        if not isinstance(given, list | tuple | None):
            raise Error(f"{kind} must be a list, not {given!r}. Start from ms.space.defaults().{kind}.")
        return [self.adopt(part, "apply") for part in (standard if given is None else given)]

    def fork(self, seed: int) -> TuneContext:
        """The same space with a random state, and a tally, of its own."""
        forked = TuneContext(self.dag, self.target, seed=seed, **self._given)
        forked._spaces, forked._variants = self._spaces, self._variants
        return forked

    def variants(self) -> list[Variant]:
        """The workload as its rewrites leave it. One that missed its check has a `fault`."""
        if self._variants is None:
            self._variants = variants_of(self.dag, self.rewrites)
        return self._variants

    def design_spaces(self) -> list[Trace]:
        if self._spaces is None:
            self._spaces = self.generate()
        return self._spaces

    def parameters(self) -> Parameters:
        """The decisions, with their types and values, for a standard optimiser."""
        return Parameters(self)

    def grid(self) -> Grid:
        return survey_grid(self)

    def nearby(self, trace: Trace, position: int) -> list[Decision]:
        return nearby_decisions(self.dag, trace, position)

    def generate(self) -> list[Trace]:
        """Run the space generator again."""
        name = type(self.space).__name__
        try:
            schedules = list(self.space.generate_design_space(self.dag))
        except Error:
            raise
        except Exception as error:
            raise Error(f"the space generator {name} failed: {error!r}") from error
        if not schedules or not all(isinstance(sch, Schedule) for sch in schedules):
            raise Error(f"the space generator {name} must give at least one Schedule, and nothing else.")
        return [sch.trace.remove_postproc().simplified() for sch in schedules]

    def sample(self, spaces: Sequence[Trace] | None = None) -> Schedule | None:
        """A random design space with its decisions drawn afresh; None if that was rejected.

        In a long trace only some are drawn, and the rest stay as the rules set them: among hundreds of
        random decisions there is always a ruinous one.
        """
        trace = self.rng.choice(spaces or self.design_spaces())
        kept = self.rng.sample(list(trace.decisions), max(0, len(trace.decisions) - _MOST_DRAWN))
        return self.realize(
            Trace(trace.instructions, {position: trace.decisions[position] for position in kept})
        )

    def mutate(self, trace: Trace) -> tuple[Schedule, str] | None:
        """One random mutator's result, finished, and that mutator's name."""
        if not any(self._weights):
            return None
        (mutator,) = self.rng.choices(self.mutators, self._weights)
        return self.mutate_with(mutator, trace)

    def mutate_with(self, mutator: Mutator, trace: Trace) -> tuple[Schedule, str] | None:
        name = type(mutator).__name__
        try:
            changed = mutator.apply(trace)
            if not isinstance(changed, Trace | None):
                raise Error(f"it returned {changed!r} in place of a Trace or None")
        except Exception as error:
            self.note_failure(name, error)
            return None
        sch = changed and self.realize(changed)
        self.tally[name, "applied" if sch else "rejected" if changed else "no_effect"] += 1
        return (sch, name) if sch else None

    def realize(self, trace: Trace) -> Schedule | None:
        """Replay a trace, repairing its decisions, and run the postprocs on the result."""
        sch = Schedule(self.dag, self.rng)
        try:
            trace.remove_postproc().apply_to_schedule(sch, repair=True)
        except IllegalStep as error:
            self.note_failure("replay", error)
            return None
        sch.enter_postproc()
        for postproc in self.postprocs:
            name, steps = type(postproc).__name__, sch.step_count
            try:
                accepted = postproc.apply(sch)
                if accepted is None:
                    raise Error("it returned None; return True to keep a candidate")
            except Exception as error:
                self.note_failure(name, error)
                return None
            if not accepted:
                self.tally[name, "rejected"] += 1
                return None
            self.tally[name, "applied" if has_changed(sch, steps) else "no_effect"] += 1
        return sch

    def neighbours(self, trace: Trace) -> Iterator[Trace]:
        """The traces with one decision moved by one step."""
        trace = trace.remove_postproc()
        for position in trace.decisions:
            for decision in self.nearby(trace, position):
                yield trace.with_decision(position, decision)

    def note_failure(self, name: str, error: Exception) -> None:
        self.tally[name, "raised"] += 1
        self.last_error = self.errors[name] = f"{name} raised {type(error).__name__}: {error}"


def _weight(mutator: Mutator) -> float:
    weight = getattr(mutator, "weight", 1.0)
    if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
        raise Error(f"the weight of {type(mutator).__name__} must be a number from 0 up, not {weight!r}.")
    return float(weight)
