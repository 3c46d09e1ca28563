"""A kernel timed in turns with each candidate, to tell a slow candidate from a slow moment.

On a shared machine, speed comes and goes in waves of tens of percent, and far longer than a trial. The
ratio of two kernels timed in turns varies half as much as either time does.
"""

from __future__ import annotations

import statistics
from collections import deque
from dataclasses import replace

from ray_msched.runtime.measure.measurement import Measurement
from ray_msched.runtime.toolchain.build import Artifact

_LONGEST_SECONDS = 0.03  # beyond this, a second kernel costs more than it tells
_OUTDATED = 1.5  # a kernel that is this much slower than the best feels other waves than it does
_LARGEST_WAVE = 1.4  # more than this is a busy core, which slows unlike kernels unequally
_REMEMBERED = 256


class Yardstick:
    def __init__(self) -> None:
        self.artifact: Artifact | None = None
        self._seconds: deque[float] = deque(maxlen=_REMEMBERED)

    @property
    def usual_seconds(self) -> float:
        return statistics.median(self._seconds)

    def correct(self, artifact: Artifact, timed: Measurement, beside: float | None) -> Measurement:
        """The time at this machine's usual speed, given the yardstick's own time `beside` it."""
        if timed.seconds is None or timed.stopped_early:
            return timed
        seconds = timed.seconds
        if beside is not None:
            self._seconds.append(beside)
            speed = self.usual_seconds / beside
            seconds *= min(max(speed, 1 / _LARGEST_WAVE), _LARGEST_WAVE)
        is_first = self.artifact is None and timed.seconds < _LONGEST_SECONDS
        if is_first or (beside is not None and min(beside, self.usual_seconds) > _OUTDATED * seconds):
            self.artifact = artifact
            self._seconds.clear()
            self._seconds.append(timed.seconds)
        return replace(timed, seconds=seconds)
