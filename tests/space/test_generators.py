import pytest

import ray_msched as ms
from ray_msched.space import PostOrderApply, ScheduleFn, Union
from tests.space.workloads import assert_right, blur, centred, context_of, distances, kinds_of, samples


class Rule:
    def __init__(self, function):
        self.apply = function


def tile_rows(sch):
    rows = sch.get_loops(sch.get_stage("D"))[0]
    sch.split(rows, sch.sample_perfect_tile(rows, 2))


def fork_with_a_note(sch, stage):
    other = sch.copy()
    other.annotate(stage, 1, key="forked")
    return [sch, other]


def test_each_rule_in_turn_visits_consumers_first():
    visits = []

    def visitor(label):
        return Rule(lambda sch, stage: visits.append((label, sch.get(stage).name)) or [sch])

    context_of(centred(), rules=[visitor("a"), visitor("b")]).design_spaces()
    assert visits == [(label, name) for label in "ab" for name in ("Y", "energy", "low")]


def test_an_inlined_stage_is_not_visited():
    visited = []

    def inline_producer(sch, stage):
        visited.append(sch.get(stage).name)
        sch.compute_inline(sch.get_stage("E"))
        return [sch]

    context_of(blur(), rules=[Rule(inline_producer)]).design_spaces()
    assert visited == ["Y"]


def test_forks_multiply_up_to_a_limit_that_keeps_the_first():
    rules = [Rule(fork_with_a_note)]
    assert len(set(context_of(centred(), rules=rules).design_spaces())) == 8
    spaces = context_of(centred(), rules=rules, space=PostOrderApply(max_spaces=3)).design_spaces()
    assert len(spaces) == 3 and not spaces[0].instructions


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda sch, stage: None, r"Rule returned None.*\[sch\]"),
        (lambda sch, stage: sch, r"(?s)Rule returned .*\[sch\]"),
        (lambda sch, stage: [], "Rule left no schedule"),
        (lambda sch, stage: [sch, sch], r"twice.*sch\.copy"),
        (lambda sch, stage: 1 / 0, "Rule failed on the stage D: ZeroDivisionError"),
    ],
)
def test_a_faulty_rule_is_named(function, message):
    with pytest.raises(ms.Error, match=message):
        context_of(distances(), rules=[Rule(function)]).design_spaces()


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (tile_rows, 1),
        (lambda sch: tile_rows(sch) or sch, 1),
        (lambda sch: tile_rows(sch) or [sch, sch.copy()], 2),
    ],
)
def test_a_schedule_function_edits_or_returns(function, count):
    spaces = context_of(distances(), space=ScheduleFn(function)).design_spaces()
    assert len(spaces) == count and all("split" in kinds_of(trace) for trace in spaces)


def test_a_bare_functions_decisions_are_drawn_again():
    found = samples(context_of(distances(m=12), space=tile_rows), 60)
    tiles = {sch.trace.named_decisions()["perfect_tile_0"] for sch in found}
    assert tiles == {(12 // inner, inner) for inner in (1, 2, 3, 4, 6, 12)}
    assert_right(found[0])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda sch: 3, "returned 3"),
        (lambda sch: [], "at least one Schedule"),
        (lambda sch: [sch.trace], "nothing else"),
        (lambda sch: {}["missing"], "ScheduleFn failed: KeyError"),
        (lambda sch: sch.get_stage("Z"), "'Z'"),
    ],
)
def test_a_faulty_schedule_function_is_explained(function, message):
    with pytest.raises(ms.Error, match=message):
        context_of(distances(), space=function).design_spaces()


def test_a_union_joins_its_generators_spaces():
    dag = distances()
    by_rules, by_hand = (context_of(dag, space=each).design_spaces() for each in (None, tile_rows))
    joined = context_of(dag, space=Union([PostOrderApply(), tile_rows])).design_spaces()
    assert list(map(kinds_of, joined)) == list(map(kinds_of, by_rules + by_hand))
