"""Schedule rules. They look at access patterns and at the target, never at names or particular shapes."""

from ray_msched.space.rules.annotations import ParallelizeVectorizeUnroll
from ray_msched.space.rules.custom import ApplyCustomRule
from ray_msched.space.rules.gpu.binding import AutoBind
from ray_msched.space.rules.gpu.reductions import CrossThreadReduction, SplitAcrossBlocks
from ray_msched.space.rules.gpu.tiling import MultiLevelTilingGPU, MultiLevelTilingTensorCore
from ray_msched.space.rules.inline import AutoInline, InlineConstantScalars
from ray_msched.space.rules.location import RandomComputeLocation
from ray_msched.space.rules.padding import ExtractPadding, SkipZeros
from ray_msched.space.rules.pipelines import ExtractEdges, PipelineFusion
from ray_msched.space.rules.reductions import AddRFactor, VectorizeReduction
from ray_msched.space.rules.row_fusion import RowFusion
from ray_msched.space.rules.selections import UnrollSelections
from ray_msched.space.rules.sequences import ScheduleSequences
from ray_msched.space.rules.tiling import MultiLevelTiling

__all__ = [
    "AddRFactor",
    "ApplyCustomRule",
    "AutoBind",
    "AutoInline",
    "CrossThreadReduction",
    "ExtractEdges",
    "ExtractPadding",
    "InlineConstantScalars",
    "MultiLevelTiling",
    "MultiLevelTilingGPU",
    "MultiLevelTilingTensorCore",
    "ParallelizeVectorizeUnroll",
    "PipelineFusion",
    "RandomComputeLocation",
    "RowFusion",
    "ScheduleSequences",
    "SkipZeros",
    "SplitAcrossBlocks",
    "UnrollSelections",
    "VectorizeReduction",
]
