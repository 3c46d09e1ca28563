"""Each kind of stored file, read whole into plain data.

A release runs these to record what its files hold, and the tests run them again on today's code.
"""

import contextlib
import io
import json
import math
from dataclasses import asdict

import numpy as np

import cost_models
import ray_msched as ms
from ray_msched.database import Database
from ray_msched.frontend.cli import main
from ray_msched.ir.dtypes import numpy_dtype
from ray_msched.ir.reference import evaluate
from ray_msched.schedule import Trace
from tests.released.folders import read_json
from tests.released.internals import internal


def inputs_for(arguments):
    """Whole numbers from 1 to 7, by a formula: a generator's stream may change with NumPy's version."""
    arrays = []
    for position, argument in enumerate(arguments):
        count = np.arange(math.prod(argument.shape)).reshape(argument.shape)
        values = (count * (position + 2) + count // 5 + position) % 7 + 1
        arrays.append(
            (values % 2 if argument.dtype == "bool" else values).astype(numpy_dtype(argument.dtype))
        )
    return arrays


def listed(outputs):
    arrays = outputs if isinstance(outputs, tuple | list) else [outputs]
    return [{"dtype": str(array.dtype), "values": np.asarray(array).tolist()} for array in arrays]


def command_output(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as exit:
            assert not exit.code, f"{arguments} exited with {exit.code}"
    return output.getvalue()


def database(path):
    with Database(path, readonly=True) as stored:
        tasks = {
            f"{dag.structural_hash} {target.key} {cache}": {
                "records": [asdict(record) for record in stored.records(dag, target, cache=cache)],
                "ranking": [record.id for record in stored.top_k(dag, target, 100, cache=cache)],
            }
            for dag in stored.workloads()
            for target in stored.targets(dag)
            for cache in ("warm", "cold")
        }
        assert sum(len(task["records"]) for task in tasks.values()) == stored.count()
        return {
            "workloads": [computation(dag) for dag in stored.workloads()],
            "targets": [asdict(target) for target in stored.targets()],
            "runs": [asdict(run) for run in stored.runs()],
            "tasks": tasks,
        }


def frames(path):
    trials = ms.analysis.load(path)
    assert set(trials["database"]) == {str(path.absolute())}
    trials = ms.analysis.with_decisions(trials).assign(database="")
    found = {
        "trials": trials,
        "runs": ms.analysis.load_runs(path),
        "best": ms.analysis.best(trials),
        "failures": ms.analysis.failures(trials),
    }
    # The other summaries are estimates, which may improve: only their columns are kept.
    estimates = ("best_so_far", "compare_arms", "wall_time")
    summaries = {name: getattr(ms.analysis, name)(trials) for name in estimates}
    return {name: _columns(frame) for name, frame in found.items()} | {
        name: dict.fromkeys(frame.reset_index().columns) for name, frame in summaries.items()
    }


def _columns(frame):
    plain = json.loads(frame.reset_index().to_json(date_format="iso", date_unit="us", double_precision=15))
    return {name: list(column.values()) for name, column in plain.items()}


def computation(dag):
    return {
        "name": dag.name,
        "hash": dag.structural_hash,
        "inputs": [[each.name, each.dtype, list(each.shape), each.constant] for each in dag.inputs],
        "outputs": [[each.name, each.dtype, list(each.shape)] for each in dag.outputs],
    }


def dags(path):
    found = {name: ms.ComputeDAG.from_json(stored) for name, stored in read_json(path).items()}
    return {
        name: computation(dag) | {"results": listed(evaluate(dag, inputs_for(dag.inputs)))}
        for name, dag in found.items()
    }


def replayed(dag, trace):
    schedule = ms.Schedule(dag)
    Trace.from_json(trace).apply_to_schedule(schedule)
    return schedule


def stored_schedules(path):
    """Pairs of schedule and target, by name."""
    return {
        name: (
            replayed(ms.ComputeDAG.from_json(each["dag"]), each["trace"]),
            ms.Target.from_json(each["target"]),
        )
        for name, each in read_json(path).items()
    }


def traces(path):
    return {
        name: {"target": target.key, "stages": _stages(schedule.state)}
        for name, (schedule, target) in stored_schedules(path).items()
    }


def _stages(state):
    """What the instructions did, with no labels, so that the printed form of a schedule is free to change."""
    places = {
        loop: [number, depth]
        for number, stage in enumerate(state.stages)
        for depth, loop in enumerate(stage.loops)
    }
    return [
        {
            "loops": [
                f"{state.kind(loop)} {loop.extent}{' reducing' * loop.is_reduction}" for loop in stage.loops
            ],
            "under": places.get(state.attach_map.loop_of(stage)),
            "initialised": places.get(stage.init_loop),
            "storage": f"{stage.scope} {list(stage.storage_shape)}",
        }
        for stage in state.stages
    ]


def experiment(path):
    plan = internal("read_plan")(path)
    return {
        "name": plan.name,
        "db": plan.arms[0].options.db.name,
        "files": plan.files,
        "workloads": [[dag.structural_hash, float(weight)] for dag, weight in plan.workloads],
        "arms": [arm.label for arm in plan.arms],
        "settings": plan.settings,
    }


def kernel(path):
    loaded = ms.load_kernel(path)
    return {
        "target": loaded.target.key,
        "measured": loaded.measured,
        "inputs": [asdict(each) for each in loaded.inputs],
        "outputs": [asdict(each) for each in loaded.outputs],
        "program": loaded.artifact.program.digest,
        "results": listed(loaded(*inputs_for(loaded.inputs))),
    }


def gpu_kernel(path):
    """All that `load_kernel` reads before it asks for a GPU."""
    artifact, constants, measured = internal("read", "archive")(path)
    return {
        "program": asdict(artifact.program) | {"source": artifact.program.digest},
        "library_bytes": len(artifact.library),
        "constants": listed(list(constants.values())),
        "measured": measured,
    }


def stored_features(path):
    """Features are only ever appended, and a saved model must ignore those that came after it."""
    with np.load(path) as arrays:
        old = [arrays[name] for name in arrays.files]
    return [np.pad(rows, [(0, 0), (0, len(cost_models.FEATURE_NAMES) - rows.shape[1])]) for rows in old]


def cost_model(path):
    model = cost_models.make_cost_model(path.stem, seed=1)
    model.load(path)
    return model.predict(stored_features(path.parents[1] / "features.npz")).tolist()


def shard(path):
    (found,) = internal("read_shards")([path])
    return {
        "dag": computation(found.dag),
        "target": asdict(found.target),
        "is_held_out": found.is_held_out,
        "samples": [sample._asdict() for sample in found.samples],
    }
