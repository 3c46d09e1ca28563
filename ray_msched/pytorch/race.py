"""A subgraph's kernel against PyTorch: whether it agrees, and which is faster."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from ray_msched.pytorch.fragments import extracted
from ray_msched.pytorch.partition import Subgraph
from ray_msched.runtime import Kernel
from ray_msched.runtime.call.arguments import tensor_to_array
from ray_msched.runtime.measure.timing import batch_of

_TOLERANCE = 1e-4  # of the largest element of PyTorch's result
_TURN_SECONDS = 0.004
_LEAST_ROUNDS, _MOST_ROUNDS = 5, 40
_PATIENT_SECONDS = 2.0
_AGREEING = 1.15

Values = Mapping[Node, Any]


def in_pytorch(nodes: Sequence[Node], values: Values) -> Callable[[], Any]:
    inputs = list(dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in nodes))
    return functools.partial(extracted(nodes[-1:], inputs).forward, *(values[each] for each in inputs))


def in_kernel(subgraph: Subgraph, kernel: Kernel, values: Values) -> tuple[Callable[[], Any], bool]:
    """The call, on activations laid out as it would have them among its own kind, and whether it is right."""
    (expected,) = in_pytorch(subgraph.nodes, values)()  # afresh, since a model may have changed its state
    operands = [each.value(*(values[node] for node in each.nodes)) for each in subgraph.operands]
    constants = {n: operands[n] for n, each in enumerate(subgraph.operands) if each.placeholder.constant}
    arrays = [tensor_to_array(each, "An input") for n, each in enumerate(operands) if n not in constants]
    expected = expected.permute(subgraph.order)
    out = torch.empty(expected.shape, dtype=expected.dtype)
    ours = functools.partial(
        kernel.with_constants(constants), *arrays, out=tensor_to_array(out, "The output")
    )
    ours()
    if not expected.is_floating_point():
        return ours, torch.equal(out, expected)
    finite, tolerance = expected.isfinite(), max(_TOLERANCE, 2 * torch.finfo(expected.dtype).eps)
    atol = tolerance * float(expected[finite].abs().max()) if finite.any() else 0.0
    return ours, torch.allclose(out, expected, rtol=tolerance, atol=atol, equal_nan=True)


def least_seconds(*calls: Callable[[], Any]) -> list[float]:
    """Each one's fastest call, over alternating rounds that go on until other rounds bear it out.

    A busy machine only ever adds time, and a stall of milliseconds would swamp a mean or a short median.
    """
    rounds: list[list[float]] = [[] for _ in calls]
    deadline = time.monotonic() + _PATIENT_SECONDS
    for count in range(1, _MOST_ROUNDS + 1):
        for call, times in zip(calls, rounds, strict=True):
            times.append(_fastest_of_a_turn(call))
        is_late = count >= 3 and time.monotonic() > deadline
        if is_late or (count >= _LEAST_ROUNDS and all(map(_is_borne_out, rounds))):
            break
    return [min(times) for times in rounds]


def _fastest_of_a_turn(call: Callable[[], Any]) -> float:
    batch, fastest, spent = batch_of(call, ()), math.inf, 0.0
    while spent < _TURN_SECONDS:
        seconds = batch(1)
        fastest, spent = min(fastest, seconds), spent + seconds
    return fastest


def _is_borne_out(times: Sequence[float]) -> bool:
    return sorted(times)[2] <= _AGREEING * min(times)
