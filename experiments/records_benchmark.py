"""What the database and the cost models cost. The traces are real; times and features are made up.

python experiments/records_benchmark.py --records 1000000
"""

import argparse
import dataclasses
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from cost_models import FEATURE_NAMES, make_cost_model
from ray_msched import analysis
from ray_msched.database import Database, Record, rows
from ray_msched.ir import ComputeDAG
from ray_msched.operators import workload
from ray_msched.schedule import Schedule
from ray_msched.target import Target

DAG, TARGET = workload("matmul:m=512,n=512,k=512"), Target()
BATCH = 1000


def milliseconds(action: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def sample_trace(dag: ComputeDAG, seed: int) -> object:
    schedule = Schedule(dag, seed)
    loops = schedule.get_loops(schedule.get_stage(dag.stages[0]))
    tiles = [schedule.split(loop, schedule.sample_perfect_tile(loop, n=4)) for loop in loops]
    schedule.reorder(*(loop for level in zip(*tiles, strict=True) for loop in level))
    return schedule.trace.as_json()


def fill(path: Path, count: int) -> None:
    """Commit one batch record by record, then copy it with fresh times until there are `count`."""
    with Database(path) as database:
        template = Record(
            run=database.begin_run({}),
            workload=database.commit_workload(DAG),
            target=database.commit_target(TARGET),
            node="node-1",
            cost_model="mlp",
            strategy="evolutionary",
            seed=0,
            origin="random",
            predicted=-14.5,
            elapsed=1.5,
            build_seconds=0.2,
            run_seconds=0.05,
            started=time.time(),
        )
        records = [
            dataclasses.replace(
                template, trial=i, program=f"{i:016x}", seconds=1.5, trace=sample_trace(DAG, i)
            )
            for i in range(BATCH)
        ]
        total = milliseconds(lambda: [database.commit_record(record) for record in records])
        print(f"commit one record: {total / BATCH:.3f} ms, the mean of {BATCH}")
        (size,) = database.file.query("SELECT avg(length(trace)) FROM records")[0]
        print(f"a trace: {len(rows.as_text(records[1].trace))} bytes as JSON, {size:.0f} stored")
        with database.file.writing() as connection:
            connection.execute(f"""CREATE TEMP TABLE copies AS
                WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i + 1 < {count // BATCH})
                SELECT records.*, i FROM n CROSS JOIN records""")
            connection.execute(f"""UPDATE copies SET id = id + i * {BATCH}, serial = serial + i * {BATCH},
                program = hex(randomblob(8)), seconds = 1 + abs(random() / 1e19)""")
            connection.execute("UPDATE copies SET standing = seconds * 1.05")
            columns = ", ".join(row[1] for row in connection.execute("PRAGMA table_info(records)"))
            connection.execute(f"INSERT INTO records SELECT {columns} FROM copies")


def database_costs(count: int) -> None:
    def look_up() -> None:
        with Database(path, readonly=True) as database:
            assert database.top_k(DAG, TARGET, 1)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tuning.db")
        fill(path, count)
        print(f"{count} records: {path.stat().st_size / count:.0f} bytes each")
        print(f"open and find the best: {milliseconds(look_up, 21):.2f} ms")
        print(f"open for writing: {milliseconds(lambda: Database(path).close()):.0f} ms")
        print(f"analysis.load: {milliseconds(lambda: analysis.load(path)):.0f} ms")


def model_costs(name: str, known: int) -> None:
    rng, model = np.random.default_rng(0), make_cost_model(name)
    features = list(rng.uniform(0, 20, (2048, 4, len(FEATURE_NAMES))).astype(np.float32))

    def update(count: int = 8) -> None:
        chosen = [features[index] for index in rng.integers(len(features), size=count)]
        model.update(chosen, rng.uniform(1, 2, count), np.zeros(count, int))

    update(known)
    training, row = milliseconds(update, 5), milliseconds(lambda: model.predict(features[:512]), 5) / 2048
    print(f"{name} after {known} samples: update {training:.0f} ms, predict {1e3 * row:.1f} µs a row")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    database_costs(parser.parse_args().records)
    for model_name in ("mlp", "xgboost"):
        for samples in (16, 4096):
            model_costs(model_name, samples)
