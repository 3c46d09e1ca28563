"""The parts that a space has unless the user says otherwise."""

from __future__ import annotations

from dataclasses import dataclass, field

from ray_msched.ir import rewrites
from ray_msched.ir.rewrites import Rewrite
from ray_msched.space import mutators, postprocs, rules
from ray_msched.space.postprocs.layout import Prefetch
from ray_msched.space.protocols import Mutator, Postproc, ScheduleRule
from ray_msched.target import Target, resolve_target
from ray_msched.target.spec import parse_spec


@dataclass
class Defaults:
    rules: list[ScheduleRule]
    mutators: list[Mutator]
    postprocs: list[Postproc]
    rewrites: list[Rewrite] = field(default_factory=list)


def defaults(target: Target | str | None = None) -> Defaults:
    """New lists, to edit and pass to `tune`."""
    stated = target if isinstance(target, Target) else parse_spec(target or "cpu")
    parts = _for_gpu() if stated.kind == "cuda" else _for_cpu()
    parts.rewrites = [
        rewrites.SkipMasked(),
        rewrites.BlockSoftmax(256 if stated.kind == "cpu" else 1024),
        rewrites.FindScans(),
        rewrites.FindScatters(),
        rewrites.OrderContractions(),
        rewrites.ExpandDistances(),
        rewrites.Winograd(),
    ]
    if stated.kind == "cpu":
        parts.rewrites += [rewrites.SeparateWindows(), rewrites.NarrowIntegers()]
        resolved = resolve_target(target)
        if resolved.extensions:
            parts.rewrites.append(rewrites.QuadIntegers(unsigned=resolved.architecture == "x86_64"))
        if resolved.architecture == "x86_64":
            parts.rewrites.append(rewrites.PairIntegers())
    return parts


def postprocs_for(target: Target, cache: str) -> list[Postproc] | None:
    """Inputs that will not be in a processor's cache are prefetched. None stands for the defaults."""
    if cache == "cold" and target.kind == "cpu":
        return [*defaults(target).postprocs, Prefetch()]
    return None


def _for_gpu() -> Defaults:
    return Defaults(
        rules=[
            rules.ApplyCustomRule(),
            rules.InlineConstantScalars(),
            rules.AutoInline(max_costly_reuse=3),  # computing again is cheaper than a trip through memory
            rules.ScheduleSequences(),
            rules.SplitAcrossBlocks(),
            rules.MultiLevelTilingTensorCore(),
            rules.MultiLevelTilingGPU(),
            rules.CrossThreadReduction(),
            rules.AutoBind(),
        ],
        mutators=[mutators.MutateTileSize(), mutators.MutateThreadBinding(), mutators.MutateUnroll()],
        postprocs=[
            postprocs.RewriteUnboundBlock(),  # first, since a fetch needs the size of its block
            postprocs.RewriteCooperativeFetch(),
            postprocs.RewriteTensorize(),
            postprocs.RewriteParallelVectorizeUnroll(),
            postprocs.VerifyGPUCode(),
        ],
    )


def _for_cpu() -> Defaults:
    return Defaults(
        rules=[
            rules.ApplyCustomRule(),
            rules.InlineConstantScalars(),
            rules.SkipZeros(),
            rules.AutoInline(),
            rules.ExtractPadding(),
            rules.ScheduleSequences(),
            rules.UnrollSelections(),
            rules.ExtractEdges(),
            rules.PipelineFusion(),
            rules.RowFusion(),  # a stage is placed before its own loops are tiled
            rules.AddRFactor(),
            rules.VectorizeReduction(),
            rules.MultiLevelTiling(),
            rules.ParallelizeVectorizeUnroll(),
            rules.RandomComputeLocation(),  # last, since it may inline the stage
        ],
        mutators=[
            mutators.MutateTileSize(),
            mutators.MutateLoopOrder(),
            mutators.MutateComputeLocation(),
            mutators.MutateUnroll(),
            mutators.MutateParallel(),
        ],
        postprocs=[
            postprocs.RewriteLayout(),  # it mirrors loops, so it comes before they are fused
            postprocs.RewriteParallelVectorizeUnroll(),
            postprocs.RewriteSlidingWindow(),
            postprocs.LimitRecomputation(),
            postprocs.RewriteReductionBlock(),
        ],
    )
