"""The parts that a space has unless the user says otherwise."""

from __future__ import annotations

from dataclasses import dataclass

from ray_msched.space import mutators, postprocs, rules
from ray_msched.space.protocols import Mutator, Postproc, ScheduleRule
from ray_msched.target import Target, resolve_target


@dataclass
class Defaults:
    rules: list[ScheduleRule]
    mutators: list[Mutator]
    postprocs: list[Postproc]


def defaults(target: Target | str | None = None) -> Defaults:
    """New lists, to edit and pass to `tune`."""
    if not isinstance(target, Target):
        resolve_target(target)  # every CPU has the same parts, but a bad name is still an error
    return Defaults(
        rules=[
            rules.ApplyCustomRule(),
            rules.InlineConstantScalars(),
            rules.SkipZeros(),
            rules.AutoInline(),
            rules.ExtractPadding(),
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
            postprocs.LimitRecomputation(),
            postprocs.RewriteParallelVectorizeUnroll(),
            postprocs.RewriteReductionBlock(),
        ],
    )
