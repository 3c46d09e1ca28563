"""One contestant in a process of its own, without torch. It answers each line of JSON with another."""

from __future__ import annotations

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

THREADS = len(os.sched_getaffinity(0))
_ROUND_SECONDS = 0.5


def ray_msched(path: str) -> Callable[..., Any]:
    import ray_msched as ms

    return ms.load_kernel(path)


def onnxruntime(path: str) -> Callable[..., Any]:
    import onnxruntime as ort

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = ort.InferenceSession(path, options)
    return lambda x: session.run(None, {"x": x})[0]


def openvino(path: str) -> Callable[..., Any]:
    import openvino as ov

    options = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": THREADS,
    }
    request = ov.Core().compile_model(path, "CPU", options).create_infer_request()
    return lambda x: request.infer([x], share_inputs=True, share_outputs=True)[0]


def _peak_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def main(name: str, path: str) -> None:
    """A request is a file of calls, which are made in turn. Each array's key is `call.argument`."""
    model, first = None, 0.0
    for line in sys.stdin:
        request, calls = json.loads(line), dict[str, list[np.ndarray]]()
        for key, array in np.load(request["calls"]).items():
            calls.setdefault(key.split(".")[0], []).append(array)
        if model is None:
            began = time.perf_counter()
            model = {"ray_msched": ray_msched, "onnxruntime": onnxruntime, "openvino": openvino}[name](path)
            model(*calls["0"])
            first = time.perf_counter() - began
        times: list[float] = []
        while len(times) < 3 or sum(times) < _ROUND_SECONDS:
            began = time.perf_counter()
            for arguments in calls.values():
                result = model(*arguments)
            times.append(time.perf_counter() - began)
        np.save(request["result"], result)
        answer = {"seconds": statistics.median(times), "first": first, "peak_bytes": _peak_bytes()}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
