"""One contestant's process: `python -m experiments.bench.contestant KIND WHAT DATA RESULTS`.

It saves what it computes on DATA's inputs as RESULTS, then answers each line of stdin with a time.
"""

from __future__ import annotations

import functools
import os
import re
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

_WARM_UP_SECONDS = 0.03
_WINDOW_SECONDS = 0.05
_BATCH_SECONDS = 0.001

Arrays = list[np.ndarray]


def enter(
    kind: str, what: str, inputs: Arrays, outputs: Arrays
) -> tuple[Callable[[], Any], Callable[[], Arrays]]:
    """The call to time, and a function that gives its results."""
    if kind == "tvm":
        from experiments.bench import tvm_peer

        return tvm_peer.load(what, inputs, outputs)
    from ray_msched.runtime.call.memory import aligned_copy

    # TVM's tensors start on a cache line, as torch's own do. A loaded array starts wherever it happens to.
    inputs, outputs = ([aligned_copy(array) for array in side] for side in (inputs, outputs))
    if kind == "torch":
        import torch

        from experiments.peers import torch_peer

        torch.set_grad_enabled(False)
        peer = torch_peer(what, inputs)
        return peer, lambda: [peer().contiguous().numpy()]
    if kind == "peer":
        from experiments.real_peers import PEERS

        library, case, *options = re.split("[:,]", what)
        given = {
            key: int(text) if text.isdecimal() else text
            for key, text in (each.split("=") for each in options)
        }
        call = PEERS[case][library](case, *inputs, *outputs, **given)
        return call, lambda: [np.asarray(call())]
    if kind == "numpy":
        return functools.partial(np.matmul, *inputs, out=outputs[0]), lambda: outputs
    from ray_msched.runtime import load_kernel

    kernel = load_kernel(what)
    if kind == "roof":
        inputs = [np.ones(argument.shape, argument.dtype) for argument in kernel.inputs]
        outputs = [kernel(*inputs)]
    if constants := {place: inputs[place] for place, each in enumerate(kernel.inputs) if each.constant}:
        kernel = kernel.with_constants(constants)
        inputs = [array for place, array in enumerate(inputs) if place not in constants]
    out = outputs[0] if len(outputs) == 1 else tuple(outputs)
    return functools.partial(kernel, *inputs, out=out), lambda: outputs


def one_round(call: Callable[[], Any]) -> float:
    timer, start, calls = timeit.Timer(call), time.perf_counter(), 0
    while time.perf_counter() - start < _WARM_UP_SECONDS:
        call()
        calls += 1
    batch = max(1, int(_BATCH_SECONDS * calls / (time.perf_counter() - start)))
    start, samples = time.perf_counter(), []
    while time.perf_counter() - start < _WINDOW_SECONDS:
        samples.append(timer.timeit(batch) / batch)
    return statistics.median(samples)


def fall_silent() -> None:
    """Pause until this process's thread pools have stopped spinning, or two seconds have passed."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.001:
            return


def main(kind: str, what: str, data: str, results: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print
    with np.load(data) as file:
        inputs, outputs = (
            [file[name] for name in file.files if name.startswith(side)] for side in ("in", "out")
        )
    call, fetch = enter(kind, what, inputs, outputs)
    call()
    np.savez(results, *fetch())
    fall_silent()
    print("ready", file=replies)
    for _ in sys.stdin:
        seconds = one_round(call)
        fall_silent()
        print(seconds, file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
