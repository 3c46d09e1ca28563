"""What a database knows of workloads like this one, and of this one on other devices."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import suppress
from math import log, prod
from typing import Any, NamedTuple

from ray_msched.database import Database
from ray_msched.errors import Error
from ray_msched.ir import ComputeDAG
from ray_msched.ir.expr import Reduce
from ray_msched.ir.walk import reads
from ray_msched.schedule import Schedule, Trace
from ray_msched.space import TuneContext
from ray_msched.space.adapt import adapted
from ray_msched.target import Target

_NEAREST, _RECORDS_OF_EACH = 4, 3
# In the units of a distance between shapes: the sum of the logarithms of their axes' ratios.
_OTHER_STRUCTURE, _OTHER_VECTORS, _OTHER_DEVICE = 1.0, 2.0, 0.3


class NearMiss(NamedTuple):
    dag: ComputeDAG
    target: Target
    distance: float


class Neighbourhood:
    """Reads the workloads once, however many tasks ask. A `selection` narrows the records, as in `top_k`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._workloads: list[ComputeDAG] | None = None

    def near_misses(self, dag: ComputeDAG, target: Target, **selection: Any) -> list[NearMiss]:
        """The other tasks that have a working kernel for the same kind of computation, nearest first."""
        if self._workloads is None:
            self._workloads = self._database.workloads()
        kind, extents = _profile(dag)
        found = []
        for other in self._workloads:
            other_kind, other_extents = _profile(other)
            for device in self._database.targets(other) if other_kind == kind else ():
                is_same = other.structural_hash == dag.structural_hash and device.key == target.key
                if (
                    device.kind == target.kind
                    and not is_same
                    and self._database.top_k(other, device, 1, **selection)
                ):
                    distance = sum(abs(log(a / b)) for a, b in zip(extents, other_extents, strict=True))
                    distance += _OTHER_STRUCTURE * (_structure(other) != _structure(dag))
                    distance += _OTHER_VECTORS * (device.vector_bytes != target.vector_bytes)
                    found.append(
                        NearMiss(other, device, distance + _OTHER_DEVICE * (device.key != target.key))
                    )
        return sorted(found, key=lambda miss: miss.distance)

    def schedules(self, context: TuneContext, **selection: Any) -> Iterator[Schedule]:
        """The near misses' best, repaired to fit the context: each one's first, then each one's second."""
        nearest = self.near_misses(context.dag, context.target, **selection)[:_NEAREST]
        bests = [
            self._database.top_k(miss.dag, miss.target, _RECORDS_OF_EACH, **selection) for miss in nearest
        ]
        for record in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*bests))):
            with suppress(Error):  # a damaged record is no reason to fail on another workload
                if sch := adapted(context, Trace.from_json(record.trace)):
                    yield sch


def _profile(dag: ComputeDAG) -> tuple[tuple[object, ...], tuple[int, ...]]:
    """Of the stage with the most work: what must be equal in a similar workload, and its axes' extents."""
    profiles = []
    for stage in dag.stages:
        assert stage.body is not None
        ranks = sorted(tensor.ndim for tensor in {read.tensor for read in reads(stage.body)})
        reduced = stage.body.axes if isinstance(stage.body, Reduce) else ()
        extents = tuple(max(axis.domain.extent, 1) for axis in (*stage.axes, *reduced))
        profiles.append(((stage.dtype, stage.ndim, len(reduced), ranks), extents))
    return max(profiles, key=lambda each: (prod(each[1]), each[0][2]), default=((), ()))


def _structure(dag: ComputeDAG) -> tuple[object, ...]:
    return len(dag.stages), *((each.dtype, each.ndim, each.constant) for each in dag.inputs)
