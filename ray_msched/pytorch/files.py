"""A model as a workload: a file that `torch.export.save` wrote, as in `model.pt2:weights=int8`."""

from __future__ import annotations

import re
from typing import NamedTuple

from ray_msched.errors import Error
from ray_msched.ir import ComputeDAG
from ray_msched.operators.registry import parameter_texts

_SPEC = re.compile(r"(?P<path>.+?\.pt2)\s*(:(?P<parameters>.*))?", re.IGNORECASE)


class ModelFile(NamedTuple):
    path: str
    tolerance: float | None = None
    weights: str | None = None

    def workloads(self) -> list[tuple[ComputeDAG, float]]:
        """The subgraphs that are worth tuning, each with its count."""
        from ray_msched.pytorch.tuning import workloads_of  # imports torch

        return workloads_of(*self)


def model_file(spec: str) -> ModelFile | None:
    """None for any other kind of workload."""
    if not (match := _SPEC.fullmatch(spec.strip())):
        return None
    texts = parameter_texts(match["parameters"] or "")
    if unknown := texts.keys() - {"tolerance", "weights"}:
        raise Error(f"a model has no parameter {min(unknown)!r}. It takes tolerance and weights.")
    try:
        tolerance = float(texts["tolerance"]) if "tolerance" in texts else None
    except ValueError:
        raise Error(f"tolerance must be a number, such as 1e-4, not {texts['tolerance']!r}.") from None
    return ModelFile(match["path"], tolerance, texts.get("weights"))
