"""What every generator, rule, mutator, postproc and extractor promises. A new one joins its list."""

import itertools
import json
from typing import Protocol

import cloudpickle
import numpy as np
import pytest

import ray_msched as ms
from ray_msched import space
from ray_msched.schedule import Trace
from ray_msched.target import resolve_target
from tests.space.workloads import DEGENERATE, OWN, assert_right, context_of, samples, target

TARGETS = {"cpu": target(), "cuda": resolve_target("cuda:sm_90")}
DEFAULTS = {kind: space.defaults(kind) for kind in TARGETS}
GENERATORS = [
    space.PostOrderApply(),
    space.ScheduleFn(lambda sch: None),
    space.Union([space.PostOrderApply(max_spaces=2), lambda sch: [sch, sch.copy()]]),
]
RULES, MUTATORS, POSTPROCS = (
    [(kind, part) for kind, defaults in DEFAULTS.items() for part in getattr(defaults, role)]
    for role in ("rules", "mutators", "postprocs")
)
POSTPROCS.append(("cpu", space.DisallowDynamicLoop()))
EXTRACTORS = [space.PerStoreFeature()]
PARTS = [*GENERATORS, *(part for _, part in RULES + MUTATORS + POSTPROCS), *EXTRACTORS]


def name_of(part):
    return part if isinstance(part, str) else type(part).__name__


@pytest.fixture(scope="module")
def dags():
    return [make() for make in OWN + DEGENERATE]


def assert_replays(sch):
    again = ms.Schedule(sch.dag)
    Trace.from_json(json.loads(json.dumps(sch.trace.as_json()))).apply_to_schedule(again)
    assert str(again) == str(sch)


def test_every_public_part_is_held_to_its_contract():
    public = [getattr(space, name) for name in space.__all__]
    parts = {
        each
        for each in public
        if isinstance(each, type)
        and Protocol not in each.__bases__
        and any(hasattr(each, method) for method in ("apply", "generate_design_space", "extract_from"))
    }
    assert parts == set(map(type, PARTS))


@pytest.mark.parametrize("generator", GENERATORS, ids=name_of)
def test_a_generator_gives_schedules_that_replay(generator, dags):
    for dag in dags:
        schedules = context_of(dag, space=generator).space.generate_design_space(dag)
        assert schedules
        for sch in schedules:
            assert_replays(sch)


@pytest.mark.parametrize(("kind", "rule"), RULES, ids=name_of)
def test_a_rule_works_alone(kind, rule, dags):
    for dag in dags:
        for sch in samples(context_of(dag, TARGETS[kind], rules=[rule]), 8):
            assert_replays(sch)
        assert ms.codegen.generate(sch, TARGETS[kind]).source


@pytest.mark.parametrize(("kind", "rule"), RULES, ids=name_of)
def test_the_other_rules_work_without_it(kind, rule, dags):
    for dag in dags:
        others = [each for each in DEFAULTS[kind].rules if each is not rule]
        context = context_of(dag, TARGETS[kind], rules=others)
        assert_replays(samples(context, 8)[0])


@pytest.mark.parametrize(("kind", "mutator"), MUTATORS, ids=name_of)
def test_a_mutator_changes_one_decision_and_leaves_its_argument(kind, mutator, dags):
    changes = 0
    for dag in dags:
        context = context_of(dag, TARGETS[kind], mutators=[mutator])
        for sch in samples(context, 6):
            trace = sch.trace
            before, mutant = trace.as_json(), context.mutators[0].apply(trace)
            assert trace.as_json() == before
            if mutant is not None:
                assert mutant.instructions == trace.remove_postproc().instructions
                assert sum(trace.decisions[i] != mutant.decisions[i] for i in trace.decisions) == 1
                changes += context.realize(mutant) is not None
    assert changes


@pytest.mark.parametrize(("kind", "postproc"), POSTPROCS, ids=name_of)
def test_a_postproc_works_alone_and_draws_nothing(kind, postproc, dags):
    for dag in dags:
        (own,) = context_of(dag, TARGETS[kind], postprocs=[postproc]).postprocs
        for sch in samples(context_of(dag, TARGETS[kind], postprocs=[]), 4):
            decisions = sch.trace.decisions
            assert isinstance(own.apply(sch), bool)
            assert sch.trace.decisions == decisions
            assert_replays(sch)


@pytest.mark.parametrize("extractor", EXTRACTORS, ids=name_of)
def test_an_extractor_gives_a_finite_matrix_for_each_candidate(extractor, dags):
    widths = set()
    for dag, on in itertools.product(dags, TARGETS.values()):
        context = context_of(dag, on)
        candidates = [space.MeasureCandidate.of(sch) for sch in (ms.Schedule(dag), *samples(context, 12))]
        matrices = extractor.extract_from(context, candidates)
        assert len(matrices) == len(candidates)
        for matrix in matrices:
            assert matrix.dtype == np.float32 and matrix.ndim == 2 and len(matrix)
            assert np.isfinite(matrix).all()
            widths.add(matrix.shape[1])
        assert extractor.extract_from(context, []) == []
    assert len(widths) == 1


def test_every_part_can_travel_to_a_worker():
    assert list(map(type, cloudpickle.loads(cloudpickle.dumps(PARTS)))) == list(map(type, PARTS))


@pytest.mark.parametrize("make", OWN + DEGENERATE)
def test_samples_and_their_mutants_compute_the_right_numbers(make):
    context = context_of(make())
    first, *_, last = samples(context, 8)
    for _ in range(6):
        last = (context.mutate(last.trace) or [last])[0]
    assert_right(first)
    assert_right(last)
