"""Collecting shards, training on them, and comparing models."""

import json
import math
import os

import numpy as np
import pytest

import ray_msched as ms
from cost_models import MlpModel, RandomModel
from ray_msched.corpus import collect
from ray_msched.corpus.evaluate import CEILING, evaluate, split
from ray_msched.corpus.lessons import lesson_of
from ray_msched.corpus.recorded import read_spaces
from ray_msched.corpus.shards import SHIPPED, Sample, Shard, read_shards, read_table
from ray_msched.corpus.workloads import HELD_OUT, TRAINING
from ray_msched.space import TuneContext
from ray_msched.target import probe_cpu
from tests.search.stand_ins import MATMUL, TILES, simulate


@pytest.fixture(scope="module")
def shipped():
    """With a few of each shard's samples, since parsing them all takes long."""
    shards = []
    for facts, dag, target, rows in map(read_table, sorted(SHIPPED.iterdir())):
        some = [Sample(json.loads(row["trace"]), row["origin"], row["seconds"]) for row in rows[::36]]
        shards.append(Shard(dag, target, some, facts["held_out"]))
    return shards


def test_the_shipped_data_has_none_of_the_benchmarks_shapes(shipped):
    from experiments.bench.plan import DEFAULT_CASES, OTHER_CASES
    from experiments.spellings import SAME_AS

    def shapes(dag):
        return tuple(tensor.shape for tensor in (*dag.inputs[:2], *dag.outputs))

    benchmark = {shapes(ms.workload(spec)) for spec in (*DEFAULT_CASES, *OTHER_CASES[:6], *SAME_AS.values())}
    assert benchmark.isdisjoint(shapes(shard.dag) for shard in shipped)
    learned = {shard.dag.structural_hash: shard.dag for shard in shipped if not shard.is_held_out}
    assert MlpModel().trained_on == set(learned) and len(learned) > 200
    assert not any(word in dag.name for dag in learned.values() for word in ("pool", "conv3d"))
    assert {space.dag.structural_hash for space in read_spaces("shipped")}.isdisjoint(learned)
    assert len({shard.target.isa for shard in shipped}) > 1 < len({shard.target.threads for shard in shipped})
    assert sum(path.stat().st_size for path in SHIPPED.iterdir()) < 15_000_000
    assert not set(HELD_OUT) & set(TRAINING)


def test_every_kind_of_shipped_trace_still_replays(shipped):
    for shard in shipped:
        assert len(lesson_of(shard).features) == len(shard.samples)


def test_collecting_resumes_and_its_shards_train_and_judge_a_model(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(collect, "HELD_OUT_SAMPLES", 3)
    monkeypatch.setattr("cost_models.pretraining._STEPS", 20)
    command = ["model", "collect", "matmul:m=8,n=16,k=8", "--held-out", "softmax:m=64,n=64", "--out", "data"]
    code, out, _ = cli(*command, "--samples", "4")
    assert (code, len(out.splitlines())) == (0, 2) and cli(*command)[1] == ""
    held, training = sorted(read_shards([tmp_path / "data"]), key=lambda shard: not shard.is_held_out)
    assert held.target == probe_cpu() and all(0 < each.again < math.inf for each in held.samples)
    assert {each.origin for each in held.samples} == {"random"} < {each.origin for each in training.samples}

    assert (
        cli("model", "train", "data", "--out", "mine")[0] == 0 and not MlpModel(weights="mine").starts_cold()
    )
    _, out, _ = cli(
        "model", "evaluate", "data", "--weights", "mine", "--cost-model", "cost_models:RandomModel", "--json"
    )
    assert [row["model"] for row in json.loads(out)] == [
        "pretrained mlp",
        "mine",
        "cost_models:RandomModel",
        CEILING,
    ]


def test_a_tuning_database_is_a_source_too(tmp_path):
    for rows in (96, 48):
        simulate(tmp_path / "db", f"matmul:m={rows},n=64,k=128", trials=5)
    training, held_out = split(read_shards([tmp_path / "db"]))
    assert [len(shard.samples) for shard in training + held_out] == [5, 5]
    assert training[0].dag.structural_hash != held_out[0].dag.structural_hash


def test_the_scores_are_what_they_are_named():
    class InOrder(RandomModel):
        def predict(self, features):
            return -np.arange(len(features))

    context = TuneContext(ms.workload(MATMUL), space=TILES)
    times = [4.0, 5.0, 2.0, 8.0, math.inf, 1.0]
    samples = [Sample(context.sample().trace.as_json(), "random", each, each) for each in times]
    first, ceiling = evaluate(
        [], [Shard(context.dag, context.target, samples, True)], {"mine": InOrder()}, {}
    )
    assert (first.top_1, first.top_5, first.pairwise) == pytest.approx((1 / 4, 1 / 2, 8 / 15))
    assert (ceiling.model, ceiling.top_1, ceiling.pairwise) == (CEILING, 1, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "broken.parquet", "--out", "w"], "Cannot read broken.parquet as a shard"),
        (["train", "empty", "--out", "w"], "nothing to train on"),
        (["train", "--out", "no/w"], "no folder no"),
        (["evaluate", "empty"], "nothing to evaluate on"),
        (["evaluate", "absent.db"], "absent.db"),
        (["evaluate", "--cost-model", "forest"], "Unknown cost model"),
    ],
)
def test_bad_input_is_named(cli, tmp_path, arguments, message):
    (tmp_path / "broken.parquet").write_text("PAR1")
    (tmp_path / "empty").mkdir()
    code, _, errors = cli("model", *arguments)
    assert code == 2 and message in errors


def test_weights_are_not_judged_on_what_they_learned_from(cli):
    sources = [
        str(path)
        for path in {
            path.name[:10]: path for path in sorted(SHIPPED.iterdir(), key=os.path.getsize)[:3]
        }.values()
    ]
    names = sorted({shard.dag.name for shard in read_shards(sources)})
    status, out, _ = cli("model", "train", *sources, "--hold-out", names[0], "--out", "w.safetensors")
    assert not status and f"of 1 workloads\n  {names[0]}\n" in out
    judged = [
        "--hold-out",
        names[0],
        "--hold-out",
        names[1],
        "--weights",
        "w.safetensors",
        "--cost-model",
        "analytic",
    ]
    status, out, err = cli("model", "evaluate", *sources, *judged, "--json")
    scores = {each["model"]: each for each in json.loads(out)}
    assert list(scores["w.safetensors"]["workloads"]) == [names[0]] and scores["w.safetensors"]["seen"] == [
        names[1]
    ]
    assert set(scores["analytic"]["workloads"]) == set(names[:2]) and names[1] in err
