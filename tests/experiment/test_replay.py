"""Recording a space, and replaying experiments on it."""

import itertools
import re
import shutil

import pandas as pd
import pytest

import ray_msched as ms
from cost_models import AnalyticModel
from ray_msched.corpus import shards
from ray_msched.corpus.recorded import read_spaces
from ray_msched.corpus.recorded_context import RecordedContext
from ray_msched.schedule import Schedule
from ray_msched.space import MeasureCandidate, TuneContext
from ray_msched.space.narrowing import narrow

HERE = "tests.experiment.test_replay"
SMALL = "matmul:m=24,n=32,k=16"
REAL_CLOCK = ["run", "database", "search_seconds", "model_seconds"]


class OnItsOwn(ms.search.SearchStrategy):
    """Makes schedules of the whole space, without the context that it is given."""

    uses_cost_model = False

    def pre_tuning(self, setup):
        super().pre_tuning(setup)
        self.whole = TuneContext(setup.context.dag, setup.context.target)

    def generate_measure_candidates(self):
        sch = self.whole.sample() or Schedule(self.whole.dag)
        return [MeasureCandidate.of(sch, "own", predicted=1.5)]


class AnyTile:
    def initialize(self, context):
        self.rng = context.rng

    def apply(self, trace):
        at = self.rng.choice([at for at, topic in trace.decision_topics().items() if topic == "tile"])
        return trace.with_decision(at, [self.rng.randint(1, 99) for _ in trace.decisions[at]])


@pytest.fixture
def replay(cli, tmp_path):
    def replay(text, expect=0, name="e"):
        (tmp_path / f"{name}.toml").write_text(f"format = 1\n{text}")
        status, _, err = cli("run", f"{name}.toml")
        assert (status or 0) == expect, err
        return err if expect else ms.analysis.load(f"{name}.db")

    return replay


@pytest.fixture
def shipped(replay):
    workload = next(space.dag.name for space in read_spaces("shipped") if "matmul" in space.dag.name)
    return lambda text, **more: replay(f"replay = 'shipped'\nworkloads = {workload!r}\n{text}", **more)


def test_a_recorded_space_is_replayed_whole_with_no_compiler(cli, replay, monkeypatch):
    status, _, err = cli("record", SMALL, "--limit", "6", "--out", "space", "--address", "in-process")
    recorded = ms.analysis.load_spaces("space")
    assert not status and 3 <= len(recorded) <= 6 and set(recorded["status"]) == {"ok"}, err
    monkeypatch.setenv("PATH", "")
    frame = replay(
        "replay = 'space'\nstrategies = ['replay-trace', 'evolutionary']\ncost_models = 'analytic'"
    )
    for _, arm in frame.groupby("arm", observed=True):
        assert sorted(arm["program"]) == sorted(set(recorded["program"]))
        assert arm["elapsed"].max() == pytest.approx((arm["build_seconds"] + arm["run_seconds"]).sum())
    timings = dict(zip(recorded["program"], recorded["timings"], strict=True))
    assert all(row.seconds in timings[row.program] for row in frame.itertuples())
    assert frame["replayed"].all() and set(frame["optimum_seconds"]) == {recorded["seconds"].min()}
    with pytest.raises(ms.NotTuned):
        ms.load(SMALL, db="e.db")


@pytest.mark.parametrize("workload", ["conv2d:h=8,w=8,ci=16,co=32", "softmax"])
def test_narrowing_keeps_every_kind_of_decision(workload):
    context = TuneContext(ms.workload(workload), "cpu:x86-64-v3,threads=4")

    def kinds(spaces, grid):
        return {
            s.decision_topics()[at] for s, g in zip(spaces, grid, strict=True) for at in g if len(g[at]) > 1
        }

    narrowed = narrow(context, 200)
    assert 100 < len({sch.fingerprint() for sch in narrowed.schedules}) == len(narrowed.schedules) <= 200
    assert kinds(narrowed.design_spaces, narrowed.grid) == kinds(context.design_spaces(), context.grid())


def test_every_strategy_and_mutator_stays_inside_and_a_seed_gives_one_frame(shipped):
    text = f"""strategies = ["evolutionary", "replay-trace", "replay-func", "optuna", "{HERE}:OnItsOwn"]
cost_models = ["mlp", "random"]
mutators = ["default", "{HERE}:AnyTile"]
seeds = "3..4"
trials = 20"""
    frame, again = shipped(text), shipped(text, name="f")
    pd.testing.assert_frame_equal(
        *(each.drop(columns=[*REAL_CLOCK, "experiment"]) for each in (frame, again))
    )
    assert list(frame.groupby("arm", observed=True)["program"].nunique()) == [20] * 12
    assert set(frame["program"]) <= set(ms.analysis.load_spaces()["program"]) and set(frame["seed"]) == {3, 4}
    assert "AnyTile" in set(frame["origin"]) and "default" not in set(frame["origin"])
    own = frame[frame["strategy"] == "OnItsOwn"]
    assert set(own["origin"]) == {"own"} and set(own["predicted"]) == {1.5} and own["cost_model"].isna().all()
    costs = ms.analysis.arm_costs(frame).set_index("arm")["model_seconds"]
    assert costs["evolutionary/mlp"] > 0 == costs["replay-trace"]


def test_a_replay_resumes_and_its_curves_end_at_the_optimum(shipped):
    text = "strategies = 'replay-trace'\nseeds = '0..2'\ntrials = "
    first, more = shipped(text + "10"), shipped(text + "2000")
    assert (
        list(more["program"][:30]) == list(first["program"]) and not more.duplicated(["arm", "program"]).any()
    )
    curve = ms.analysis.convergence(more)
    assert (curve["low_seconds"] <= curve["best_seconds"]).all() and (
        curve["best_seconds"] <= curve["high_seconds"]
    ).all()
    assert curve["share_of_optimum"].max() <= 1 and curve["share_of_optimum"].iloc[-1] > 0.9
    curves = ms.analysis.best_so_far(more)
    firsts = curves[curves["share_of_optimum"] >= 1 / 1.2].groupby("seed")["trials"].min()
    assert ms.analysis.trials_to_reach(more, within=0.2)["trials"].item() == firsts.median()
    assert "never" not in ms.analysis.write_report("e.db", "r.html").read_text().partition("Convergence")[0]


def test_a_recorded_schedule_cannot_be_changed_for_the_other_arms():
    context = RecordedContext(read_spaces("shipped")[0])
    sch = next(filter(None, (context.sample() for _ in itertools.count())))
    with pytest.raises(ms.Error, match="copy"):
        sch.get_stage(0)
    assert sch.copy().get_stage(0) is not None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("replay = 'nowhere'", "line 2: There is no nowhere"),
        ("replay = '.'", "holds no recorded space"),
        ("replay = 'shipped'\nrules = ['default', '-AutoInline']", "line 3: a replay cannot change rules"),
        ("replay = 'shipped'\nworkloads = 'NRM'", "line 3: no space of .* is recorded"),
        ("replay = 'shipped'\nseeds = '9..2'", "line 3: seeds must be"),
        ("replay = 'shard.parquet'", "a shard, not a recorded space"),
    ],
)
def test_what_cannot_be_replayed_is_refused(replay, tmp_path, text, message):
    if "shard" in text:
        shutil.copy(next(shards.SHIPPED.iterdir()), tmp_path / "shard.parquet")
    assert re.search(message, replay(text, expect=2)) and not (tmp_path / "e.db").exists()


def test_models_score_the_same_candidates_in_one_frame():
    shard = next(shards.SHIPPED.iterdir())
    frame = ms.analysis.load_corpus(shard, ["analytic", "random"], features=True)
    assert list(frame["predicted.analytic"]) == list(AnalyticModel().predict(list(frame["features"])))
    assert frame["predicted.random"].notna().all() and len(frame) == len(
        shards.read_shards([shard])[0].samples
    )
