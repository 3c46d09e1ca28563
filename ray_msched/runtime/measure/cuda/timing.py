"""Timing work on a GPU by its own events, which see when it ends and not when it was asked for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ray_msched.runtime.call.cuda.device import Device, Memory
from ray_msched.runtime.measure.timing import Batch
from ray_msched.target import driver
from ray_msched.target.driver import call

Enqueue = Callable[[Any], None]
"""Puts one call on that stream."""


class Stopwatch:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._stream = call("cuStreamCreate", 0)
        self._start, self._stop = (call("cuEventCreate", 0) for _ in range(2))

    def warm(self, enqueue: Enqueue) -> Batch:
        """Calls are replayed from a graph, so that a host busy with builds leaves no gaps between them."""
        graphs: dict[int, Any] = {}

        def batch(calls: int) -> float:
            if calls not in graphs:
                graphs[calls] = self._captured(enqueue, calls)
                self._device.release_with(batch, "cuGraphExecDestroy", graphs[calls])
                call("cuGraphLaunch", graphs[calls], self._stream)  # the first launch also uploads it
            return self._seconds(lambda stream: call("cuGraphLaunch", graphs[calls], stream))

        return batch

    def cold(self, enqueue: Enqueue, l2_bytes: int) -> Batch:
        flood = Memory(self._device, 2 * l2_bytes)

        def one_call() -> float:
            call("cuMemsetD8Async", flood.address, 0, 2 * l2_bytes, self._stream)
            return self._seconds(enqueue)

        return lambda calls: sum(one_call() for _ in range(calls))

    def _captured(self, enqueue: Enqueue, calls: int) -> Any:
        mode = driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call("cuStreamBeginCapture", self._stream, mode)
        for _ in range(calls):
            enqueue(self._stream)
        graph = call("cuStreamEndCapture", self._stream)
        executable = call("cuGraphInstantiate", graph, 0)
        call("cuGraphDestroy", graph)
        return executable

    def _seconds(self, enqueue: Enqueue) -> float:
        call("cuEventRecord", self._start, self._stream)
        enqueue(self._stream)
        call("cuEventRecord", self._stop, self._stream)
        call("cuEventSynchronize", self._stop)
        return max(call("cuEventElapsedTime", self._start, self._stop) / 1e3, 1e-9)
