"""Timing one call: the median of short batches, after a warm-up."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Any

from ray_msched.runtime.measure.measurement import Measurement

# Noise comes in waves far slower than any affordable window, so a longer one would be no steadier.
WINDOW_SECONDS = 0.010
_WARM_UP_SECONDS = 0.001
_BATCH_SECONDS = 0.0005
_LONG_CALL_SECONDS = 0.05

Batch = Callable[[int], float]
"""Makes that many calls and returns the seconds that they took."""


def batch_of(function: Callable[..., Any], inputs: tuple[Any, ...], **options: Any) -> Batch:
    def batch(calls: int) -> float:
        start = perf_counter()
        for _ in itertools.repeat(None, calls):
            function(*inputs, **options)
        return perf_counter() - start

    return batch


def time_calls(batch: Batch, *, hopeless_seconds: float = float("inf"), is_warm: bool = False) -> Measurement:
    """Give up once no call has beaten `hopeless_seconds`. With `is_warm`, a long first call counts."""
    start = perf_counter()
    warm_up = [batch(1)]
    while perf_counter() - start < _WARM_UP_SECONDS:
        warm_up.append(batch(1))
    calls = max(1, int(_BATCH_SECONDS * len(warm_up) / (perf_counter() - start)))
    samples = warm_up if is_warm and warm_up[0] > _LONG_CALL_SECONDS else []
    start = perf_counter()
    while True:
        samples.append(batch(calls) / calls)
        elapsed = perf_counter() - start
        is_hopeless = elapsed > WINDOW_SECONDS / 5 and min(samples) > hopeless_seconds
        is_enough = elapsed > WINDOW_SECONDS and (len(samples) >= 3 or elapsed > _LONG_CALL_SECONDS)
        if is_hopeless or is_enough:
            return Measurement("ok", statistics.median(samples), None, len(samples) * calls, is_hopeless)


def time_in_turns(
    batch: Batch, rival: Batch, *, hopeless_seconds: float, contending_speed: float = 0.0
) -> tuple[Measurement, float]:
    """A kernel's time, and its rival's over the same moments.

    Three turns are enough for a kernel that in none of them has `contending_speed` times its rival's speed.
    """
    first = [_turn(each, 1) for each in (batch, rival)]
    calls = [max(1, int(2 * _BATCH_SECONDS / seconds)) for seconds in first]
    samples, ratios = [], []
    start = perf_counter()
    while True:
        samples.append(_turn(batch, calls[0]))
        ratios.append(_turn(rival, calls[1]) / samples[-1])
        elapsed = perf_counter() - start
        is_hopeless = min(samples) > hopeless_seconds
        is_settled = elapsed > 2 * WINDOW_SECONDS or max(ratios) < contending_speed
        if is_hopeless or (len(samples) >= 3 and is_settled) or elapsed > _LONG_CALL_SECONDS:
            seconds = statistics.median(samples)
            timed = Measurement("ok", seconds, None, len(samples) * calls[0], is_hopeless)
            return timed, seconds * statistics.median(ratios)


def _turn(batch: Batch, calls: int) -> float:
    """Seconds per call. A short first call is left out: it finds the caches as the rival left them."""
    first = batch(1)
    return first if first > _WARM_UP_SECONDS else batch(calls) / calls
