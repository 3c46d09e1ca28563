"""Postprocs: the steps that follow from a candidate's decisions, and the checks that reject it."""

from ray_msched.space.postprocs.gpu import (
    RewriteCooperativeFetch,
    RewriteTensorize,
    RewriteUnboundBlock,
    VerifyGPUCode,
)
from ray_msched.space.postprocs.layout import RewriteLayout
from ray_msched.space.postprocs.limits import DisallowDynamicLoop, LimitRecomputation
from ray_msched.space.postprocs.loops import RewriteParallelVectorizeUnroll
from ray_msched.space.postprocs.reduction import RewriteReductionBlock
from ray_msched.space.postprocs.windows import RewriteSlidingWindow

__all__ = [
    "DisallowDynamicLoop",
    "LimitRecomputation",
    "RewriteCooperativeFetch",
    "RewriteLayout",
    "RewriteParallelVectorizeUnroll",
    "RewriteReductionBlock",
    "RewriteSlidingWindow",
    "RewriteTensorize",
    "RewriteUnboundBlock",
    "VerifyGPUCode",
]
