"""Search spaces: the rules that make them, the mutators that move in them, and their features."""

from ray_msched.ir import rewrites
from ray_msched.ir.rewrites import Rewrite
from ray_msched.space.candidate import ArgInfo, MeasureCandidate, TensorInfo
from ray_msched.space.context import TuneContext
from ray_msched.space.features import PerStoreFeature
from ray_msched.space.generators import PostOrderApply, ScheduleFn, Union
from ray_msched.space.mutators import (
    MutateComputeLocation,
    MutateLoopOrder,
    MutateParallel,
    MutateThreadBinding,
    MutateTileSize,
    MutateUnroll,
)
from ray_msched.space.parameters import Parameter, Parameters
from ray_msched.space.postprocs import (
    DisallowDynamicLoop,
    LimitRecomputation,
    RewriteCooperativeFetch,
    RewriteLayout,
    RewriteParallelVectorizeUnroll,
    RewriteReductionBlock,
    RewriteTensorize,
    RewriteUnboundBlock,
    VerifyGPUCode,
)
from ray_msched.space.presets import defaults
from ray_msched.space.protocols import (
    FeatureExtractor,
    Mutator,
    PartContext,
    Postproc,
    ScheduleRule,
    SpaceGenerator,
)
from ray_msched.space.report import PartReport, survey
from ray_msched.space.rules import (
    AddRFactor,
    ApplyCustomRule,
    AutoBind,
    AutoInline,
    CrossThreadReduction,
    ExtractPadding,
    InlineConstantScalars,
    MultiLevelTiling,
    MultiLevelTilingGPU,
    MultiLevelTilingTensorCore,
    ParallelizeVectorizeUnroll,
    RandomComputeLocation,
    RowFusion,
    SkipZeros,
    SplitAcrossBlocks,
    VectorizeReduction,
)
from ray_msched.space.untuned import default_schedule

__all__ = [
    "AddRFactor",
    "ApplyCustomRule",
    "ArgInfo",
    "AutoBind",
    "AutoInline",
    "CrossThreadReduction",
    "DisallowDynamicLoop",
    "ExtractPadding",
    "FeatureExtractor",
    "InlineConstantScalars",
    "LimitRecomputation",
    "MeasureCandidate",
    "MultiLevelTiling",
    "MultiLevelTilingGPU",
    "MultiLevelTilingTensorCore",
    "MutateComputeLocation",
    "MutateLoopOrder",
    "MutateParallel",
    "MutateThreadBinding",
    "MutateTileSize",
    "MutateUnroll",
    "Mutator",
    "ParallelizeVectorizeUnroll",
    "Parameter",
    "Parameters",
    "PartContext",
    "PartReport",
    "PerStoreFeature",
    "PostOrderApply",
    "Postproc",
    "RandomComputeLocation",
    "Rewrite",
    "RewriteCooperativeFetch",
    "RewriteLayout",
    "RewriteParallelVectorizeUnroll",
    "RewriteReductionBlock",
    "RewriteTensorize",
    "RewriteUnboundBlock",
    "RowFusion",
    "ScheduleFn",
    "ScheduleRule",
    "SkipZeros",
    "SpaceGenerator",
    "SplitAcrossBlocks",
    "TensorInfo",
    "TuneContext",
    "Union",
    "VectorizeReduction",
    "VerifyGPUCode",
    "default_schedule",
    "defaults",
    "rewrites",
    "survey",
]
