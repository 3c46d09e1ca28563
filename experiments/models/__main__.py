"""Tune whole models, check them against eager PyTorch, and race them: `python -m experiments.models`."""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ray_msched as ms
from experiments.models import catalogue, llama_cpp
from experiments.models.catalogue import Example

CASES = {
    "resnet50": (catalogue.resnet50, None),
    "minilm": (catalogue.minilm, None),
    "smollm-bfloat16": (catalogue.smollm, "bfloat16"),
    "smollm-int8": (catalogue.smollm, "int8"),
}
TOLERANCE = 1e-4
_PROMPT, _DECODED = 128, 64
_AGREEMENT = {None: 1e-3, "bfloat16": 1e-3, "int8": 0.1}  # of the largest result
_QUIET_SECONDS = 0.3  # for the last contestant's threads to stop spinning

Calls = Sequence[Sequence[torch.Tensor]]


class Worker:
    def __init__(self, stack: ExitStack, name: str, path: Path) -> None:
        command = [sys.executable, "-m", "experiments.models.worker", name, str(path)]
        self._process = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        self._files = {"calls": f"{path.parent}/calls.npz", "result": f"{path.parent}/result.npy"}
        self.last: dict[str, float] = {}

    def seconds(self, calls: Calls, expected: torch.Tensor, agreement: float) -> float:
        assert self._process.stdin and self._process.stdout
        arrays: Any = {f"{n}.{i}": x.numpy() for n, call in enumerate(calls) for i, x in enumerate(call)}
        np.savez(self._files["calls"], **arrays)
        print(json.dumps(self._files), file=self._process.stdin, flush=True)
        self.last = json.loads(self._process.stdout.readline())
        limit = agreement * float(expected.abs().max())
        np.testing.assert_allclose(np.load(self._files["result"]), expected, rtol=0, atol=limit)
        return self.last["seconds"]


def work_for(case: str, example: Example) -> dict[str, Calls]:
    if case == "resnet50":
        return {"one image": [example.inputs]}
    tokens = torch.randint(1000, 9000, (1, 256))
    if case == "minilm":
        return {f"{count} tokens": [[tokens[:, :count]]] for count in (9, 40, 200)}
    return {
        f"decoding {_DECODED} tokens": [[tokens[:, [n]], torch.tensor([n])] for n in range(_DECODED)],
        f"a prompt of {_PROMPT}": [[tokens[:, :_PROMPT], torch.arange(_PROMPT)]],
    }


def in_eager(example: Example, calls: Calls) -> torch.Tensor:
    if isinstance(example.inputs, Mapping):
        return [example.model(**dict(zip(example.inputs, call, strict=True))) for call in calls][-1]
    return example.model(*calls[-1])


def race(contestants: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    times = defaultdict(list)
    for turn in range(rounds):
        for name in list(contestants)[:: -1 if turn % 2 else 1]:
            time.sleep(_QUIET_SECONDS)
            times[name].append(contestants[name]())
    return {name: statistics.median(each) for name, each in times.items()}


def run_case(case: str, options: argparse.Namespace) -> None:
    make, weights = CASES[case]
    example, saved, exported = make(), options.results / f"{case}.kernel", options.results / f"{case}.onnx"
    how: Any = {"db": options.results / f"{case}.db", "tolerance": TOLERANCE, "weights": weights}
    how["dynamic_shapes"] = example.dynamic_shapes
    if options.seconds:
        ms.tune_model(example.model, example.inputs, seconds=options.seconds, **how)
    kernel = ms.compile_model(example.model, example.inputs, **how)
    kernel.save(saved)
    with ExitStack() as stack:
        workers = {"ray_msched": Worker(stack, "ray_msched", saved)}
        if not weights:
            shapes = example.dynamic_shapes
            torch.onnx.export(*example[:2], exported, input_names=["x"], dynamic_shapes=shapes, verbose=False)
            workers |= {name: Worker(stack, name, exported) for name in ("onnxruntime", "openvino")}
        for label, calls in work_for(case, example).items():
            check = calls, in_eager(example, calls), _AGREEMENT[weights]
            contestants = {name: partial(worker.seconds, *check) for name, worker in workers.items()}
            if weights and options.llama_cpp:
                model = llama_cpp.converted(options.llama_cpp, weights, options.results)
                counts = (0, _DECODED) if len(calls) > 1 else (_PROMPT, 0)
                contestants["llama.cpp"] = partial(llama_cpp.seconds, options.llama_cpp, model, *counts)
            times = race(contestants, options.rounds)
            listed = ", ".join(f"{name} {1e3 * seconds:.2f} ms" for name, seconds in times.items())
            ours = times.pop("ray_msched")
            print(f"{case}, {label}: {listed}" + (f"; {min(times.values()) / ours:.2f}×" if times else ""))
        last, held = workers["ray_msched"].last, kernel.artifact.program.inputs[-2:]
    peak, stored = last["peak_bytes"] / 1e6, sum(each.shape[0] for each in held) / 1e6
    print(
        f"{case}: loaded and called in {last['first']:.2f} s; {peak:.0f} MB at most, for {stored:.0f} stored"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument(
        "--seconds", type=float, default=600, help="for tuning; 0 keeps the database as it is"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--results", type=Path, default=Path("results/models"))
    parser.add_argument("--llama-cpp", type=Path, help=llama_cpp.__doc__)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"There is no case {min(unknown)}. Choose among {', '.join(CASES)}.")
    options.results.mkdir(parents=True, exist_ok=True)
    torch.set_grad_enabled(False)
    for case in options.cases or CASES:
        torch.manual_seed(0)
        run_case(case, options)


if __name__ == "__main__":
    main()
