"""Small workloads, devices and a way to write runs briefly."""

from ray_msched.database import Record
from ray_msched.ir import ComputeDAG, compute, placeholder, reduce_axis
from ray_msched.ir import sum as reduce_sum
from ray_msched.schedule import Schedule
from ray_msched.target import Target

X = Target(isa="x86-64-v3", model="x", threads=2)
Y = Target(isa="x86-64-v4", model="y", threads=2)


def matmul(n=8, dtype="float32", label="A"):
    a, b = placeholder((n, n), dtype, name=label), placeholder((n, n), dtype, name="B")
    k = reduce_axis(n, name="k")
    return ComputeDAG([a, b], [compute((n, n), lambda i, j: reduce_sum(a[i, k] * b[k, j], axis=k), name="C")])


DAG = matmul()


def tiled(tile=4, dag=DAG):
    """A schedule with two decisions."""
    schedule = Schedule(dag)
    stage = schedule.get_stage("C")
    rows = schedule.get_loops(stage)[0]
    schedule.split(
        rows, schedule.sample_perfect_tile(rows, n=2, decision=[dag.outputs[0].shape[0] // tile, tile])
    )
    schedule.annotate(stage, schedule.sample_categorical([0, 16], decision=1), key="unroll")
    return schedule


def write_run(database, outcomes, *, dag=DAG, target=X, run=None, experiment=None, **fields):
    """An outcome is a time in seconds or a kind of failure. Returns the records' ids."""
    run = run or database.begin_run({"trials": len(outcomes)}, experiment=experiment)
    task = {"run": run, "workload": database.commit_workload(dag), "target": database.commit_target(target)}
    ids = []
    for trial, outcome in enumerate(outcomes):
        result = {"status": outcome, "error": "why"} if isinstance(outcome, str) else {"seconds": outcome}
        values = {"trial": trial, "program": f"{run}-{trial}", "elapsed": trial + 1.0} | result | fields
        ids.append(database.commit_record(Record(**task, **values)))
    return ids


def best(database, k=10, dag=DAG, target=X, **filters):
    return [record.best_estimate for record in database.top_k(dag, target, k, **filters)]
