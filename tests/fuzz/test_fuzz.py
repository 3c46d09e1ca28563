"""A short run of the fuzzer. `make fuzz` runs it long."""

from dataclasses import replace

import pytest

from tests.fuzz import campaign
from tests.fuzz.campaign import run_campaign


def test_random_programs_are_right_and_use_every_primitive():
    report = run_campaign(seed=0, programs=campaign.PROGRAMS_IN_CI)
    assert not report.failures, "\n\n".join(report.failures)
    assert not report.unused


@pytest.mark.parametrize(("isa", "programs"), [(None, 60), ("sm_90", 24)])
def test_pipelines_scans_and_rewrites_are_right(isa, programs):
    report = run_campaign(campaign.PATTERNS, programs, isa)
    assert not report.failures, "\n\n".join(report.failures)
    assert isa or not report.unused


@pytest.mark.parametrize(
    ("seed", "options"),
    [(0, {}), (campaign.PATTERNS, {"sanitize": True}), (0, {"isa": "sm_90"})],
    ids=["random", "patterns under the sanitizers", "cuda"],
)
def test_programs_with_sizes_are_right_at_several(seed, options):
    report = run_campaign(campaign.SIZES + seed, 24, **options)
    assert not report.failures, "\n\n".join(report.failures)


def test_random_cuda_programs_are_right_in_emulation():
    report = run_campaign(seed=0, programs=96, isa="sm_90")
    assert not report.failures, "\n\n".join(report.failures)
    assert all(report.uses[kind] for kind in ("bind", "pipeline", "set_scope", "pad_storage"))


@pytest.mark.parametrize(
    ("seed", "options"),
    [
        (120, {"sanitize": True}),
        (180, {"compiler": "clang"}),
        (240, {"isa": "armv8-a"}),
        (300, {"isa": "x86-64-v4"}),
    ],
    ids=["sanitizers", "clang", "aarch64", "sixteen lanes"],
)
def test_other_toolchains(seed, options):
    report = run_campaign(seed, programs=12, **options)
    assert not report.failures, "\n\n".join(report.failures)


@pytest.mark.parametrize(
    ("seed", "isa"),
    [
        pytest.param(1211, None, id="gcc dropped a nest"),
        pytest.param(1835, None, id="a vector compared with itself"),
        pytest.param(3692, None, id="pixels in parallel"),
        pytest.param(4662, None, id="a loop that never runs"),
        pytest.param(601, "sm_90", id="a pipeline's prologue declared a variable twice"),
    ],
)
def test_what_long_runs_have_found(seed, isa):
    report = run_campaign(seed, 1, isa)
    assert not report.failures, report.failures[0]


def test_a_wrong_program_is_reported_with_what_repeats_it(monkeypatch):
    generate = campaign.generate

    def doing_nothing(sch, target):
        program = generate(sch, target)
        entry = "MS_ENTRY int ms_run(void *const *args, void *packed, void *workspace, int threads) {"
        return replace(program, source=program.source.replace(entry, entry + " if (threads) return 0;"))

    monkeypatch.setattr(campaign, "generate", doing_nothing)
    (failure,) = run_campaign(seed=3, programs=1).failures
    assert "--seed 3 " in failure and "are wrong" in failure and "sch.get_stage(" in failure
