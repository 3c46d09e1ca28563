"""Checking contestants' outputs, and timing them in alternating rounds."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments.bench.plan import Plan
from ray_msched.errors import Error
from ray_msched.ir.dtypes import is_float, numpy_dtype
from ray_msched.ir.reference import Expected, expect
from ray_msched.ir.reference.inputs import Case
from ray_msched.operators import workload
from ray_msched.runtime import Problem, device_lock


class Entry(NamedTuple):
    """`kind` and `what` are as contestant.py takes them."""

    kind: str
    what: str


def race(plan: Plan, spec: str, entries: dict[str, Entry]) -> dict[str, list[float]]:
    """Each entry's seconds per call, round by round."""
    dag = workload(spec)
    case = Problem(dag, seed=12345).cases[0]  # not the inputs that any kernel was tuned on
    if "centroid_sums" in spec:  # PyTorch refuses labels that are out of range
        inputs = [
            case.inputs[0],
            np.random.default_rng(0).integers(0, dag.outputs[0].shape[0], len(case.inputs[1])),
        ]
        case = Case("labels in range", inputs, expect(dag, inputs))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        arrays = {f"in{i}": array for i, array in enumerate(case.inputs)}
        for i, output in enumerate(dag.outputs):
            poison = np.nan if is_float(output.dtype) else 113
            arrays[f"out{i}"] = np.full(output.shape, poison, numpy_dtype(output.dtype))
        np.savez(folder / "data.npz", allow_pickle=False, **arrays)
        processes = {}
        for name, entry in entries.items():
            python = plan.tvm_python if entry.kind == "tvm" else sys.executable
            processes[name] = process = subprocess.Popen(
                [
                    python,
                    "-m",
                    "experiments.bench.contestant",
                    *entry,
                    folder / "data.npz",
                    folder / f"{name}.npz",
                ],
                env=plan.environment(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
        for name, process in processes.items():
            _reply(name, process)
            if entries[name].kind != "roof":
                _check(
                    f"{name} on {spec}",
                    folder / f"{name}.npz",
                    [_as_a_library(each, spec) for each in case.expected]
                    if entries[name].kind == "peer"
                    else case.expected,
                )
        times: dict[str, list[float]] = {name: [] for name in entries}
        with device_lock().exclusive():
            for turn in range(plan.rounds):
                for name in reversed(processes) if turn % 2 else processes:
                    print(file=processes[name].stdin, flush=True)
                    times[name].append(float(_reply(name, processes[name])))
    return times


def _as_a_library(expected: Expected, spec: str) -> Expected:
    """A peer may use any algorithm, and so round in its own way."""
    share = 1e-2 if "int4" in spec else 1e-4  # PyTorch takes that one in bfloat16
    slack = share * np.abs(expected.value).max() * (expected.value.dtype.kind == "f")
    return Expected(expected.value, np.maximum(expected.tolerance, slack), expected.name)


def _reply(name: str, process: subprocess.Popen[str]) -> str:
    assert process.stdout is not None
    if line := process.stdout.readline():
        return line
    raise Error(
        f"The contestant {name} ended with status {process.wait()}. Leave it out, or see its error above."
    )


def _check(who: str, results: Path, expected: list[Expected]) -> None:
    with np.load(results) as file:
        for name, reference in zip(file.files, expected, strict=True):
            if fault := reference.mismatch(file[name]):
                raise Error(f"{who} is wrong, so it gets no time: {fault}")
