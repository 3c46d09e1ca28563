"""A schedule that is ready to be measured, and the description of its arguments."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ray_msched.errors import Error
from ray_msched.ir import dtypes
from ray_msched.ir.dag import ComputeDAG
from ray_msched.schedule import Schedule


class ArgInfo(ABC):
    """One argument of a kernel. Tensors are the only kind."""

    @abstractmethod
    def as_json(self) -> list[Any]: ...

    @staticmethod
    def from_json(data: Any) -> TensorInfo:
        match data:
            case ["TENSOR", str(dtype), [*shape]] if all(type(size) is int and size >= 0 for size in shape):
                return TensorInfo(dtypes.dtype_name(dtype), tuple(shape))
        raise Error(f'{data!r} does not describe an argument. The form is ["TENSOR", "float32", [8, 4]].')

    @staticmethod
    @lru_cache(maxsize=16)
    def from_dag(dag: ComputeDAG) -> tuple[TensorInfo, ...]:
        """The inputs, then the outputs."""
        return tuple(TensorInfo(tensor.dtype, tensor.capacity) for tensor in (*dag.inputs, *dag.outputs))


@dataclass(frozen=True)
class TensorInfo(ArgInfo):
    dtype: str
    shape: tuple[int, ...]

    def as_json(self) -> list[Any]:
        return ["TENSOR", self.dtype, list(self.shape)]


@dataclass(frozen=True)
class MeasureCandidate:
    sch: Schedule
    args_info: tuple[ArgInfo, ...]
    origin: str | None = None
    """For the frame's column of that name; the strategy's name by default."""
    predicted: float | None = None

    @staticmethod
    def of(sch: Schedule, origin: str | None = None, predicted: float | None = None) -> MeasureCandidate:
        return MeasureCandidate(sch, ArgInfo.from_dag(sch.dag), origin, predicted)
