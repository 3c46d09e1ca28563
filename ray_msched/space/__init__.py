"""Search spaces: the rules that make them, the mutators that move in them, and their features."""

from ray_msched.space.candidate import ArgInfo, MeasureCandidate, TensorInfo
from ray_msched.space.context import TuneContext
from ray_msched.space.features import PerStoreFeature
from ray_msched.space.generators import PostOrderApply, ScheduleFn, Union
from ray_msched.space.mutators import (
    MutateComputeLocation,
    MutateLoopOrder,
    MutateParallel,
    MutateTileSize,
    MutateUnroll,
)
from ray_msched.space.postprocs import (
    DisallowDynamicLoop,
    LimitRecomputation,
    RewriteLayout,
    RewriteParallelVectorizeUnroll,
    RewriteReductionBlock,
)
from ray_msched.space.presets import defaults
from ray_msched.space.protocols import FeatureExtractor, Mutator, Postproc, ScheduleRule, SpaceGenerator
from ray_msched.space.report import PartReport, survey
from ray_msched.space.rules import (
    AddRFactor,
    ApplyCustomRule,
    AutoInline,
    ExtractPadding,
    InlineConstantScalars,
    MultiLevelTiling,
    ParallelizeVectorizeUnroll,
    RandomComputeLocation,
    RowFusion,
    SkipZeros,
    VectorizeReduction,
)
from ray_msched.space.untuned import default_schedule

__all__ = [
    "AddRFactor",
    "ApplyCustomRule",
    "ArgInfo",
    "AutoInline",
    "DisallowDynamicLoop",
    "ExtractPadding",
    "FeatureExtractor",
    "InlineConstantScalars",
    "LimitRecomputation",
    "MeasureCandidate",
    "MultiLevelTiling",
    "MutateComputeLocation",
    "MutateLoopOrder",
    "MutateParallel",
    "MutateTileSize",
    "MutateUnroll",
    "Mutator",
    "ParallelizeVectorizeUnroll",
    "PartReport",
    "PerStoreFeature",
    "PostOrderApply",
    "Postproc",
    "RandomComputeLocation",
    "RewriteLayout",
    "RewriteParallelVectorizeUnroll",
    "RewriteReductionBlock",
    "RowFusion",
    "ScheduleFn",
    "ScheduleRule",
    "SkipZeros",
    "SpaceGenerator",
    "TensorInfo",
    "TuneContext",
    "Union",
    "VectorizeReduction",
    "default_schedule",
    "defaults",
    "survey",
]
