"""Real tuning runs, for baseline x86-64 so that any such machine can run them, and the files made of them."""

import math
import os
from unittest import mock

import numpy as np
import torch

import cost_models
import ray_msched as ms
from ray_msched.database import Database
from tests.released import readings
from tests.released.internals import internal
from tests.released.record.schedules import CPU, GPU

DENSE = "dense:m=5,n=12,k=8,constant=true"

_ISA = "cpu:x86-64"


class FailsOnce(ms.search.LocalBuilder):
    """Gives the database a failure."""

    builds = 0

    def build(self, program):
        FailsOnce.builds += 1
        if FailsOnce.builds == 3:
            raise ms.Error("refused, on two lines:\n“quoted” ×")
        return super().build(program)


def write_database(db):
    common = {"db": db, "address": "in-process", "target": _ISA}
    ms.tune(DENSE, trials=6, threads=1, builder=FailsOnce, **common)
    ms.tune(DENSE, trials=1, threads=2, seed=1, cache="cold", strategy="replay-trace", **common)
    with mock.patch.dict(os.environ, RAY_MSCHED_ISA="x86-64"):  # only this machine's own target is raced
        ms.tune_model(torch.nn.Linear(4, 3).eval(), torch.ones(2, 4), trials=1, threads=1, **common)
    readings.command_output("run", "resumed.toml", "--address", "in-process")
    with Database(db) as database:
        database.reject(_dense_records(database)[-1].id, "wrong", "rejected afterwards")
        database.begin_run({"note": "never ended, as when the driver is killed"})


def _dense_records(database):
    return list(database.records(ms.workload(DENSE), ms.target.resolve_target(_ISA, 1)))


def write_kernels(db, folder):
    folder.mkdir()
    dag = ms.workload(DENSE)
    _, *weights = zip(dag.inputs, readings.inputs_for(dag.inputs), strict=True)
    ms.load(dag, db, target=_ISA, threads=1).with_constants(dict(weights)).save(folder / "constants.kernel")

    x, rows = ms.placeholder((8, 3), "float16", "x"), ms.placeholder((4,), "int32", "rows")
    scale = ms.placeholder((3,), name="scale", constant=True)
    picked = ms.compute((4, 3), lambda i, j: x[rows[i], j] * scale[j], "picked")
    sch = ms.Schedule(ms.ComputeDAG([x, rows, scale], [picked, ms.compute((4,), lambda i: rows[i] > 3)]))
    sch.parallel(sch.get_loops(sch.get_stage(picked))[0])
    ms.build(sch, target=CPU).save(folder / "parallel.kernel")

    # `Kernel.save` is this call, but a Kernel cannot be made without a GPU.
    artifact = ms.runtime.compile_program(ms.codegen.generate(ms.space.default_schedule(dag, GPU), GPU))
    internal("write", "archive")(folder / "dense.cuda", artifact, {2: weights[1][1]}, False)


def write_cost_models(folder):
    """The times are made up: what matters is that every part of each model has been trained."""
    folder.mkdir()
    features = []
    for target in CPU, GPU:
        context = ms.space.TuneContext(ms.workload("dense:m=64,n=64,k=64"), target)
        samples = list(filter(None, (context.sample() for _ in range(32))))[:8]
        features += ms.space.PerStoreFeature().extract_from(
            context, [*map(ms.space.MeasureCandidate.of, samples)]
        )
    np.savez_compressed("features.npz", *features)
    lessons = features, np.random.default_rng(0).uniform(1e-5, 1e-4, 16), np.repeat([0, 1], 8)
    for name, options in {
        "mlp": {"width": 8},
        "xgboost": {"rounds": 3},
        "analytic": {},
        "random": {},
    }.items():
        model = cost_models.make_cost_model(name, **options)
        if name == "mlp":
            model.pretrain(*lessons)
        model.update(*lessons)
        path = folder / f"{name}.{'safetensors' if name == 'mlp' else 'json'}"
        model.save(path)
        assert readings.cost_model(path) == model.predict(features).tolist()


def write_shards(db, folder):
    folder.mkdir()
    with Database(db, readonly=True) as database:
        samples = [
            internal("Sample", "shards")(
                each.trace, each.origin, each.seconds or math.inf, each.confirmed_seconds
            )
            for each in _dense_records(database)
        ]
    shard = internal("Shard")(ms.workload(DENSE), ms.target.resolve_target(_ISA, 1), samples, True)
    internal("write_shard")(shard, folder / "dense.parquet")
