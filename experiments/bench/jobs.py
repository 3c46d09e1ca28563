"""Work that needs a fresh process: `python -m experiments.bench.jobs JOB FOLDER SETTINGS`.

Each job leaves its kernel in FOLDER and, last of all, result.json. Imports are inside the jobs, both so
that they count as tuning time and because TVM's interpreter may lack ray-msched.
"""

from __future__ import annotations

import importlib
import json
import statistics
import sys
import time
import timeit
from pathlib import Path
from typing import Any


def tune(folder: Path, spec: str, seed: int, trials: int | None, seconds: float | None) -> dict[str, Any]:
    start = time.perf_counter()
    import ray_msched as ms
    from ray_msched.space.variants import arithmetic_of

    database = folder / "tuning.db"
    result = ms.tune(ms.workload(spec), trials=trials, seconds=seconds, seed=seed, db=database)
    wall_seconds = time.perf_counter() - start
    result.kernel().save(folder / "kernel")
    afresh = _timed_afresh(folder / "kernel") if trials else None
    timed = ms.analysis.load(database).query("status == 'ok'")
    return {
        "wall_seconds": wall_seconds,
        "reported_seconds": result.best_seconds,
        "afresh_seconds": afresh,
        "trials": result.trials,
        "arithmetic": arithmetic_of(result.schedule.state),
        "history": timed[["elapsed", "seconds"]].to_numpy().tolist(),
    }


def _timed_afresh(path: Path) -> float:
    """As the race would time it, but before the machine's speed has had minutes to drift."""
    import numpy as np

    from experiments.bench.contestant import enter, one_round
    from ray_msched.runtime import load_kernel

    kernel, rng = load_kernel(path), np.random.default_rng(1)
    inputs, outputs = (
        [rng.uniform(0.5, 1, each.shape).astype(each.dtype) for each in side]
        for side in (kernel.inputs, kernel.outputs)
    )
    call, _ = enter("kernel", str(path), inputs, outputs)
    return statistics.median(one_round(call) for _ in range(5))


def build(folder: Path, spec: str) -> dict[str, Any]:
    import ray_msched as ms

    ms.build(ms.workload(spec)).save(folder / "kernel")
    return {}


def tune_tvm(folder: Path, **settings: Any) -> dict[str, Any]:
    start = time.perf_counter()
    from experiments.bench import tvm_peer

    # TVM insists on parsing intrinsics that these cases never use. That time is not held against it.
    paused = time.perf_counter()
    importlib.import_module("tvm.s_tir.tensor_intrin")
    return tvm_peer.tune(folder, start + time.perf_counter() - paused, **settings)


def build_tvm(folder: Path, **settings: Any) -> dict[str, Any]:
    from experiments.bench import tvm_peer

    tvm_peer.build_best(folder, **settings)
    return {}


def call_overhead(folder: Path) -> dict[str, Any]:
    """Seconds of one call that adds four elements, in alternating rounds."""
    import numpy as np
    import torch

    import ray_msched as ms

    x, y = ms.placeholder((4,)), ms.placeholder((4,))
    kernel = ms.build(ms.ComputeDAG([x, y], [ms.compute((4,), lambda i: x[i] + y[i])]))
    arrays, tensors = np.ones((3, 4), "float32"), torch.ones(3, 4)
    calls = {
        "kernel on arrays": (kernel, *arrays),
        "np.add": (np.add, *arrays),
        "kernel on tensors": (kernel, *tensors),
        "torch.add": (torch.add, *tensors),
    }
    timers = {
        name: timeit.Timer("f(a, b, out=c)", globals=dict(zip("fabc", call, strict=True)))
        for name, call in calls.items()
    }
    rounds = [{name: timer.timeit(2000) / 2000 for name, timer in timers.items()} for _ in range(21)]
    return {name: statistics.median(each[name] for each in rounds) for name in calls}


if __name__ == "__main__":
    job, where, settings = sys.argv[1:]
    outcome = globals()[job](Path(where), **json.loads(settings))
    Path(where, "result.partial").write_text(json.dumps(outcome))
    Path(where, "result.partial").replace(Path(where, "result.json"))
