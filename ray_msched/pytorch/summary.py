"""What tune_model returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class SubgraphSummary:
    """Equal subgraphs, or all the uses of an operator that is not imported. Times are for one of `count`."""

    subgraph: str
    count: int
    share: float
    """Of PyTorch's time for all the rows."""
    torch_seconds: float
    kernel_seconds: float | None
    speedup: float | None
    flops: int | None
    trials: int
    left_to_pytorch: str | None
    """Why, if it is."""


@dataclass(frozen=True)
class ModelSummary:
    subgraphs: Sequence[SubgraphSummary]
    """The largest share first."""
    wall_seconds: float

    @property
    def flop_share(self) -> float:
        """Of the imported subgraphs' operations, those that run in our kernels."""
        flops = [(each.count * (each.flops or 0), each.left_to_pytorch) for each in self.subgraphs]
        return sum(count for count, left in flops if not left) / max(sum(count for count, _ in flops), 1)

    def frame(self) -> pd.DataFrame:
        import pandas as pd

        columns = [field.name for field in fields(SubgraphSummary)]
        numbers = {"kernel_seconds": "float64", "speedup": "float64", "flops": "Int64"}
        return pd.DataFrame(map(astuple, self.subgraphs), columns=columns).astype(numbers)

    def __str__(self) -> str:
        lines = ["share  count  speed-up  subgraph"]
        for each in self.subgraphs:
            speedup = f"{each.speedup:7.2f}×" if each.speedup else " " * 8
            left = f"  [left to PyTorch: {each.left_to_pytorch}]" if each.left_to_pytorch else ""
            lines.append(f"{each.share:5.1%}  {each.count:5}  {speedup}  {each.subgraph}{left}")
        return "\n".join(lines)

    __repr__ = __str__
