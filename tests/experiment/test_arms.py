"""Ablations: options as axes, and arms listed one by one."""

import pytest

import ray_msched as ms
from ray_msched.experiment.plan import read_plan
from ray_msched.space import TuneContext
from ray_msched.tuning.tasks import make_context
from tests.search.stand_ins import MATMUL

STAND_INS = "builder = 'tests.search.stand_ins:NoCompiler'\nrunner = 'tests.search.stand_ins:Replaying'\n"


@pytest.fixture
def write(tmp_path):
    def write(text):
        (tmp_path / "e.toml").write_text(f"format = 1\nworkloads = {MATMUL!r}\n{text}")
        return tmp_path / "e.toml"

    return write


def test_lists_of_parts_their_options_and_switches_are_axes(write):
    arms = read_plan(
        write("""transfer = [true, false]
mutators = [["default", "-MutateUnroll"], ["default", { name = "MutateTileSize", weight = [1, 9] }], []]""")
    ).arms
    assert len(arms) == 8
    target = ms.target.resolve_target("cpu:x86-64-v3")
    mutators = {
        arm.label: {
            type(m).__name__: m.weight
            for m in make_context(arm.options, ms.workload(MATMUL), target).mutators
        }
        for arm in arms
        if arm.options.transfer
    }
    standard = {type(each).__name__: each.weight for each in ms.space.defaults(target).mutators}
    label = "evolutionary/mlp/seed=0/mutators={}/transfer=true".format
    assert mutators == {
        label("default+-MutateUnroll"): {name: w for name, w in standard.items() if name != "MutateUnroll"},
        label("default+MutateTileSize(weight=1)"): standard | {"MutateTileSize": 1},
        label("default+MutateTileSize(weight=9)"): standard | {"MutateTileSize": 9},
        label("none"): {},
    }


def run(cli, path):
    status, _, err = cli("run", str(path), "--address", "in-process")
    assert not status, err
    return ms.analysis.load(path.with_suffix(".db"))


def test_all_arms_have_one_start_or_none(cli, write):
    text = f"{STAND_INS}trials = 2\nstrategies = ['evolutionary', 'replay-trace', 'optuna']\n"
    frame = run(cli, write(text + "cost_models = ['analytic', { name = 'mlp', pretrained = false }]"))
    starts = frame[frame["origin"] == "default"]
    assert len(starts) == 4 and starts["program"].nunique() == 1
    text += "name = 'f'\ndb = 'e.db'\ncost_models = 'analytic'\n"
    frame = run(cli, write(text + "rules = [['default'], ['default', '-AutoInline']]"))
    assert "default" not in set(frame.loc[frame["experiment"] == "f", "origin"])


def test_listed_arms_keep_their_labels_and_may_differ_in_anything(cli, write):
    text = f"""{STAND_INS}trials = 2
seeds = "0..1"
strategies = "replay-trace"
[[arms]]
label = "warm"
[[arms]]
label = "cold, one thread"
cache = "cold"
threads = 1
trials = 3
"""
    frame = run(cli, write(text))
    assert dict(frame.groupby(["arm", "cache"], observed=True).size()) == {
        (f"{label}/seed={seed}", label[:4]): trials
        for label, trials in (("warm", 2), ("cold, one thread", 3))
        for seed in (0, 1)
    }
    assert run(cli, write(text)).equals(frame)
    status, _, err = cli("run", str(write(text + "strategy = 'replay-func'")), "--address", "in-process")
    assert status == 2 and "would not compare" in err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[arms]]\nseeds = 1", "line 3: each arm is a table with a label"),
        ("[[arms]]\nlabel = 'a'\n[[arms]]\nlabel = 'a'", "given twice"),
        ("transfer = true\n[[arms]]\nlabel = 'a'\ntransfer = 3", "line 6: transfer is true or false"),
        ("[[arms]]\nlabel = 'a'\nworkloads = 'C2D'", "line 5: unknown key 'workloads'"),
        ("mutators = ['default', '-MutateUnrol']", "Unknown mutator 'MutateUnrol'.*MutateUnroll"),
        ("mutators = [{ name = 'MutateUnroll', wait = 2 }]", "check its options"),
    ],
)
def test_bad_arms_are_refused_at_their_line(write, text, message):
    with pytest.raises(ms.Error, match=message):
        read_plan(write(text))


def test_parameters_name_every_schedule_of_a_small_space():
    from tests.search.stand_ins import TILES

    parameters = TuneContext(ms.workload(MATMUL), space=TILES, postprocs=[]).parameters()
    assert [(each.kind, len(each.values)) for each in parameters.of(0)] == [
        ("ordinal", n) for n in (6, 4, 6, 3)
    ]
    values = {each.name: each.values[-1] for each in parameters}
    assert list(parameters.realize(values).trace.named_decisions().values()) == [8, 32, 64, 4]
    with pytest.raises(ms.Error, match="one of"):
        parameters.realize(values | {parameters.of(0)[0].name: 7})
