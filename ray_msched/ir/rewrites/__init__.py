"""From a DAG to a cheaper DAG that computes the same. Each rewrite sees access patterns, never names."""

from ray_msched.ir.rewrites.contractions import ExpandDistances, OrderContractions
from ray_msched.ir.rewrites.dots import PairIntegers, QuadIntegers
from ray_msched.ir.rewrites.integers import NarrowIntegers
from ray_msched.ir.rewrites.masks import SkipMasked
from ray_msched.ir.rewrites.sequences import FindScans, FindScatters
from ray_msched.ir.rewrites.softmax import BlockSoftmax
from ray_msched.ir.rewrites.stages import Rewrite, replacing_stages, with_body
from ray_msched.ir.rewrites.windows import SeparateWindows
from ray_msched.ir.rewrites.winograd import Winograd

__all__ = [
    "BlockSoftmax",
    "ExpandDistances",
    "FindScans",
    "FindScatters",
    "NarrowIntegers",
    "OrderContractions",
    "PairIntegers",
    "QuadIntegers",
    "Rewrite",
    "SeparateWindows",
    "SkipMasked",
    "Winograd",
    "replacing_stages",
    "with_body",
]
