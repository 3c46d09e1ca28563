"""`ray-msched space`."""

from __future__ import annotations

from typing import Annotated

import typer

from ray_msched.cli import common

_COUNTS = ("applied", "no_effect", "duplicate", "rejected", "raised")


def space(
    spec: common.Spec,
    samples: Annotated[int, typer.Option(min=1, help="How many schedules to sample and mutate.")] = 200,
    seed: common.Seed = 0,
    target: common.TargetName = "cpu",
    threads: common.Threads = None,
    space: common.Space = None,
    rules: common.Rules = None,
    mutators: common.Mutators = None,
    postprocs: common.Postprocs = None,
) -> None:
    """Sample a workload's space, and count what each rule, mutator and postproc did."""
    from ray_msched.space import survey
    from ray_msched.target import resolve_target
    from ray_msched.tuning.kernels import as_dag
    from ray_msched.tuning.options import Options

    options = Options(
        seed=seed,
        space=space,
        rules=common.with_defaults(rules),
        mutators=common.with_defaults(mutators),
        postprocs=common.with_defaults(postprocs),
    )
    context = options.make_context(as_dag(spec), resolve_target(target, threads))
    reports = survey(context, samples)
    print(f"{context.dag.name} on {context.target}: {samples} samples\n")
    common.print_table(
        ["kind", "name", *(count.replace("_", " ") for count in _COUNTS)],
        ([report.kind, report.name, *(getattr(report, count) for count in _COUNTS)] for report in reports),
    )
    for report in reports:
        if report.error:
            print(f"\n{report.name}: {report.error}")
