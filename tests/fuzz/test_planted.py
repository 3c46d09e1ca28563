"""Faults planted in the compiler, each of which the programs of CI's run must show more than once."""

import contextlib
import inspect
import sys
import textwrap

import pytest

from ray_msched.codegen import verify
from ray_msched.codegen.c.stores import _StorePrinter
from ray_msched.codegen.nest import NestBuilder
from ray_msched.codegen.passes import bounds, expand, tails
from ray_msched.ir import extremes
from tests.fuzz.campaign import BATCH, PROGRAMS_IN_CI, Case, Report, present_toolchains, run_batch

FAULTS = {
    "accumulators never resume": (NestBuilder._open_and_close, "(is_first, reset, resume)", "((), reset)"),
    "a fold starts anew": (NestBuilder._open_and_close, "= guarded(is_first,", "= guarded((),"),
    "a block keeps the last one's sum": (NestBuilder.build, "self.block_at if is_resumed else None", "0"),
    "blocks overlap": (NestBuilder._cut_long_sum, "(cut.steps - 1)", "cut.steps"),
    "idle lanes are folded": (_StorePrinter._folded_into, "self.lane.extent < self.width", "False"),
    "a vector of a fold is lost": (expand._merged_folds, "*rest)", ")"),
    "a loop stops early": (bounds._restricted, "-stride + 1", "-stride"),
    "an edge is taken for the interior": (extremes.least_over, "last if coefficient < 0", "last if False"),
    "a tail is dropped": (tails._Tails._versioned, "inner._versioned(rolled_up(body)", "inner._versioned(()"),
}


@pytest.fixture(scope="module")
def cases():
    turns, references, prepared = present_toolchains(), {}, []
    for seed in range(PROGRAMS_IN_CI):
        toolchain = turns[seed // BATCH % len(turns)]
        case = Case(seed, toolchain.isa)
        case.prepare(references)
        prepared.append((case, toolchain))
    return prepared


@contextlib.contextmanager
def planted(function, right, wrong):
    source, namespace = (
        textwrap.dedent(inspect.getsource(function)),
        dict(vars(sys.modules[function.__module__])),
    )
    assert source.count(right) == 1
    exec(source.replace(right, wrong), namespace)
    original, function.__code__ = function.__code__, namespace[function.__name__].__code__
    try:
        yield
    finally:
        function.__code__ = original


@pytest.mark.parametrize("fault", FAULTS)
def test_wrong_numbers_show_it(cases, fault, monkeypatch):
    monkeypatch.delenv(verify.SWITCH)
    report = Report(set())
    with planted(*FAULTS[fault]):
        for case, toolchain in cases:
            if (program := case.generated(case.sch)).source != case.program.source:
                monkeypatch.setattr(case, "program", program)
                run_batch([case], toolchain, report)
            if len(report.failures) == 2:
                break
    assert len(report.failures) == 2
