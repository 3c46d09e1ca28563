"""What a whole model's kernel has beyond others: its state, and a profile of its steps."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ray_msched.codegen.program import Program
from ray_msched.errors import Error
from ray_msched.runtime.toolchain.build import Artifact

if TYPE_CHECKING:
    from ray_msched.runtime.call.kernel import Kernel


def first_state(program: Program, weights: np.ndarray) -> np.ndarray:
    """Its zeros take no memory until they are written."""
    assert program.model is not None
    state = np.frombuffer(mmap.mmap(-1, program.inputs[-1].shape[0], flags=mmap.MAP_PRIVATE), np.uint8)
    state[: program.model.initial_bytes] = weights[: program.model.initial_bytes]
    return state


def with_weights(artifact: Artifact, weights: np.ndarray) -> Kernel:
    from ray_msched.runtime.call.kernel import Kernel  # whose methods are made of this module

    place = len(artifact.program.inputs) - 2
    return Kernel(artifact, _constants={place: weights, place + 1: first_state(artifact.program, weights)})


class StepTime(NamedTuple):
    """`seconds` are those of all `count` uses, in one call."""

    subgraph: str
    count: int  # type: ignore[assignment]
    seconds: float
    share: float


@dataclass(frozen=True)
class Profile:
    steps: Sequence[StepTime]
    """The slowest first. `pandas.DataFrame(profile.steps)` makes a table."""

    def __str__(self) -> str:
        rows = (
            f"{each.share:5.1%}  {1e6 * each.seconds:9.1f}  {each.count:5}  {each.subgraph}"
            for each in self.steps
        )
        return "\n".join(["share         µs  count  subgraph", *rows])

    __repr__ = __str__


def profile(kernel: Kernel, inputs: Sequence[Any], repeats: int) -> Profile:
    program, own = kernel.artifact.program, kernel.copy()
    if program.model is None or not isinstance(repeats, int) or repeats < 1:
        raise Error("A profile is of a kernel from compile_model, and takes at least one repeat.")
    steps, state = program.model.steps, own._constants[len(program.inputs) - 1]
    clock, rounds = state[: 8 * (1 + len(steps))].view(np.int64), []
    for _ in range(repeats + 1):
        state[:] = kernel._constants[len(program.inputs) - 1]
        clock[0] = 1
        own(*inputs)
        rounds.append(clock[1:] / 1e9)
    times = np.median(rounds[1:], axis=0)
    rows = (
        StepTime(*step, float(seconds), float(seconds / times.sum()))
        for step, seconds in zip(steps, times, strict=True)
    )
    return Profile(sorted(rows, key=lambda each: -each.seconds))
