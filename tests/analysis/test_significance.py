"""Comparisons on a simulated device whose timings are noisy and drift, where the truth is known."""

import itertools
import math
import random

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ray_msched as ms
from ray_msched.runtime import Measurement
from tests.search.stand_ins import MATMUL, NoCompiler

HERE = "tests.analysis.test_significance"


class Drifting:
    """Each timing is off by 8%, and the whole device slows and recovers by 30%. All programs are equal."""

    clock, noise = itertools.count(), random.Random(0)

    def run(self, job):
        drift = 1 + 0.3 * math.cos(next(self.clock) / 150) ** 2
        return Measurement("ok", self.truth(job) * drift * math.exp(self.noise.gauss(0, 0.08)))

    def truth(self, job):
        return 1e-3


class LikesUnrolling(Drifting):
    def truth(self, job):
        return 1e-3 / 1.05 if any(step.kind == "unroll" for step in job.trace.instructions) else 1e-3


def plain(sch):
    _, _, k = sch.get_loops(sch.get_stage(0))
    return sch.split(k, [None, sch.sample_categorical(list(range(2, 16)))])


def unrolled(sch):
    sch.unroll(plain(sch)[1])


def rolled(sch):
    plain(sch)


def study(cli, tmp_path, runner, arms, seeds):
    head = f"format = 1\nworkloads = {MATMUL!r}\nstrategies = 'replay-trace'\npostprocs = []\n"
    head += f"seeds = '0..{seeds - 1}'\n"
    head += f"builder = '{NoCompiler.__module__}:NoCompiler'\nrunner = '{HERE}:{runner}'\n"
    tables = (
        f"[[arms]]\nlabel = {label!r}\nspace = '{HERE}:{space}'\ntrials = {n}\n" for label, space, n in arms
    )
    (tmp_path / "e.toml").write_text(head + "".join(tables))
    status, out, err = cli("run", "e.toml", "--address", "in-process")
    assert not status, err
    return ms.analysis.load("e.db"), out


def test_more_trials_of_equal_programs_look_better_at_first_but_not_in_the_audit(cli, tmp_path):
    frame, _ = study(cli, tmp_path, "Drifting", [("few", "rolled", 1), ("many", "rolled", 12)], 24)
    firsts = ms.analysis.best_so_far(frame).groupby(["arm", "seed"], observed=True)["first_seconds"].min()
    assert stats.ttest_rel(np.log(firsts["few"]), np.log(firsts["many"])).pvalue < 0.01
    (test,) = ms.analysis.paired_tests(frame, confidence=0.999).itertuples()
    assert test.low < 1 < test.high and test.pairs == 24
    assert set(ms.analysis.best(frame, by="arm")["timing"]) == {"audit"}
    assert ms.analysis.best_so_far(frame)["audited"].all()


def test_a_true_gain_of_five_percent_is_found_and_opens_the_report(cli, tmp_path):
    frame, out = study(cli, tmp_path, "LikesUnrolling", [("a", "rolled", 2), ("b", "unrolled", 2)], 150)
    (test,) = ms.analysis.paired_tests(frame, confidence=0.99).itertuples()
    assert (test.arm, test.rival, test.differs) == ("b", "a", True) and test.low < 1.05 < test.high
    assert "b is best" in out
    page = ms.analysis.write_report("e.db", "r.html").read_text()
    assert page.index("b is best") < page.index("Best kernels")


def winners(rng, gains, seeds=8, workloads=3):
    """A frame of winners alone. Seeds and workloads differ far more than arms do."""
    luck = rng.normal(0, 0.3, (seeds, workloads))
    rows = [
        {
            "arm": f"{arm}/seed={seed}",
            "seed": seed,
            "workload": f"w{w}",
            "audit_seconds": math.exp(luck[seed, w] + rng.normal(0, 0.03)) / gain,
        }
        for (arm, gain), seed, w in itertools.product(gains.items(), range(seeds), range(workloads))
    ]
    same = dict.fromkeys(["target", "cache", "run", "experiment", "cost_model", "strategy"], "x")
    return pd.DataFrame(rows).assign(
        **same, chosen=True, standing=1.0, seconds=1.0, confirmed_seconds=1.0, flops=1.0
    )


def test_identical_arms_differ_at_no_more_than_the_stated_rate():
    rng, studies = np.random.default_rng(0), 100
    tests = [
        ms.analysis.paired_tests(winners(rng, dict.fromkeys("abcd", 1)), confidence=0.8)
        for _ in range(studies)
    ]
    corrected, plain = (sum((each[p] < 0.2).any() for each in tests) for p in ("corrected_p", "p"))
    assert 8 <= corrected <= stats.binom.ppf(0.99, studies, 0.2) < plain


def test_the_tests_are_scipys_and_the_ranks_span_workloads():
    frame = winners(np.random.default_rng(1), {"slow": 1, "fast": 1.2, "mid": 1.1}, workloads=6)
    logs = np.log(frame.set_index([frame["arm"].str.split("/").str[0], "seed", "workload"])["audit_seconds"])
    for over, level in (("seeds", "seed"), ("workloads", "workload")):
        test = ms.analysis.paired_tests(frame, over=over).iloc[0]
        expected = stats.ttest_rel(*(logs[arm].groupby(level).mean() for arm in ("mid", "fast")))
        assert (test["arm"], test["rival"], test["p"]) == ("fast", "mid", pytest.approx(expected.pvalue))
    ranks = ms.analysis.rank_arms(frame)
    assert list(zip(ranks["arm"], ranks["mean_rank"], strict=True)) == [("fast", 1), ("mid", 2), ("slow", 3)]
    assert ranks["critical_difference"][0] == pytest.approx(2.343 * math.sqrt(3 * 4 / 6 / 6), rel=1e-3)
    assert ranks["friedman_p"][0] == pytest.approx(stats.chi2.sf(12, 2))


def test_one_search_of_each_proves_nothing():
    frame = winners(np.random.default_rng(1), {"a": 1, "b": 2}, seeds=1, workloads=1)
    assert "b leads" in ms.analysis.verdict(frame) and "cannot say" in ms.analysis.verdict(frame)
    assert "no two arms" in ms.analysis.verdict(frame[:1])


def test_a_row_that_was_never_timed_again_does_not_stand_for_its_arm():
    frame = winners(np.random.default_rng(1), {"a": 1}, seeds=1, workloads=1).drop(
        columns=["chosen", "audit_seconds"]
    )
    lucky = frame.assign(standing=0.5, seconds=0.48, confirmed_seconds=math.nan)
    (row,) = ms.analysis.best(pd.concat([lucky, frame], ignore_index=True), by="arm").itertuples()
    assert (row.best_seconds, row.timing) == (1.0, "final")
