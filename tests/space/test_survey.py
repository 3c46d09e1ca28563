import pytest

from ray_msched import space
from tests.space.workloads import centred, context_of, distances

OUTCOMES = ("applied", "no_effect", "duplicate", "rejected", "raised")


class Mine:
    def __init__(self, function):
        self.apply = function


def surveyed(dag, count, **parts):
    return {report.name: report for report in space.survey(context_of(dag, **parts), count)}


def outcomes(report):
    return {name: getattr(report, name) for name in OUTCOMES if getattr(report, name)}


def test_every_default_part_has_a_row():
    reports, parts = surveyed(distances(96, 96, 96), 20), space.defaults()
    for kind, listed in (("rule", parts.rules), ("mutator", parts.mutators), ("postproc", parts.postprocs)):
        assert [r.name for r in reports.values() if r.kind == kind] == [type(p).__name__ for p in listed]
    assert sum(outcomes(reports["PostOrderApply"]).values()) == 20
    assert reports["MultiLevelTiling"].applied and reports["MutateTileSize"].applied
    assert not reports["RowFusion"].applied
    assert not any(report.raised or report.error for report in reports.values())


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda sch, stage: [sch], {"no_effect": 3}),
        (lambda sch, stage: sch.get_loops(stage) and [sch], {"no_effect": 3}),
        (lambda sch, stage: [sch, sch.copy()], {"duplicate": 1 + 2 + 4}),
        (lambda sch, stage: sch.unroll(sch.get_loops(stage)[-1]) or [sch], {"applied": 3}),
        (lambda sch, stage: 1 / 0, {"raised": 1}),
    ],
)
def test_a_rules_outcomes(function, expected):
    report = surveyed(centred(), 4, rules=[Mine(function)])["Mine"]
    assert outcomes(report) == expected
    assert ("ZeroDivisionError" in (report.error or "")) == ("raised" in expected)


def out_of_range(trace):
    topics = trace.decision_topics()
    return trace.with_decision(next(i for i in topics if topics[i] == "unroll"), 99)


@pytest.mark.parametrize(
    ("function", "outcome"),
    [
        (lambda trace: None, "no_effect"),
        (lambda trace: trace, "duplicate"),
        (out_of_range, "rejected"),
        (lambda trace: 1 / 0, "raised"),
    ],
)
def test_a_mutators_outcomes(function, outcome):
    reports = surveyed(distances(), 6, mutators=[Mine(function)], postprocs=[])
    assert outcomes(reports["Mine"]) == {outcome: 6}
    assert ("replay" in reports) == (outcome == "rejected")


@pytest.mark.parametrize(
    ("function", "outcome"),
    [
        (lambda sch: bool(sch.get_stage("D")), "no_effect"),
        (lambda sch: sch.annotate(sch.get_stage("D"), 1, key="seen") or True, "applied"),
        (lambda sch: False, "rejected"),
        (lambda sch: 1 / 0, "raised"),
    ],
)
def test_a_postprocs_outcomes(function, outcome):
    assert outcomes(surveyed(distances(), 6, mutators=[], postprocs=[Mine(function)])["Mine"]) == {outcome: 6}


def test_a_space_of_one_schedule_gives_duplicates():
    report = surveyed(distances(), 6, space=lambda sch: None)["ScheduleFn"]
    assert outcomes(report) == {"applied": 1, "duplicate": 5}
