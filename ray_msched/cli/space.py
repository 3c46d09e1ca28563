"""`ray-msched space`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from ray_msched.cli import common
from ray_msched.tuning.options import Options

if TYPE_CHECKING:
    from ray_msched.space import TuneContext

_COUNTS = ("applied", "no_effect", "duplicate", "rejected", "raised")


@common.with_flags("seed", "threads", "space", *common.SPACE_PARTS)
def space(
    spec: common.Spec,
    samples: Annotated[int, typer.Option(min=1, help="How many schedules to sample and mutate.")] = 200,
    target: common.TargetName = "cpu",
    **given: Any,
) -> None:
    """Sample a workload's space, and count what each rule, mutator and postproc did."""
    from ray_msched.space import survey
    from ray_msched.target import resolve_target
    from ray_msched.tuning.kernels import as_dag
    from ray_msched.tuning.tasks import make_context

    options = Options(**common.with_default_parts(given))
    context = make_context(options, as_dag(spec), resolve_target(target, options.threads))
    reports = survey(context, samples)
    print(f"{context.dag.name} on {context.target}: {samples} samples")
    if not any(report.kind in ("space", "rule") and report.error for report in reports):
        parameters = context.parameters()
        count, spaces = parameters.count_schedules(), len(parameters.design_space.values)
        size = f"at most {parameters.combinations:,}" if count is None else f"{count:,}"
        print(f"{spaces} design spaces, with {len(list(parameters)) - 1} decisions and {size} schedules")
        _print_variants(context)
    print()
    common.print_table(
        ["kind", "name", *(count.replace("_", " ") for count in _COUNTS)],
        ([report.kind, report.name, *(getattr(report, count) for count in _COUNTS)] for report in reports),
    )
    for report in reports:
        if report.error:
            print(f"\n{report.name}: {report.error}")


def _print_variants(context: TuneContext) -> None:
    from ray_msched.space.variants import ORIGINAL, Variant, promising, tolerance_hint

    variants, searched = context.variants(), promising(context.variants())
    if (names := [each.name for each in variants]) != [ORIGINAL]:
        variants = variants if ORIGINAL in names else [Variant(ORIGINAL, context.dag), *variants]
        print()
        common.print_table(
            ["variant", "operations", ""],
            (
                (
                    each.name,
                    f"{each.arithmetic:,.0f}",
                    "searched" if each in searched else f"dropped: {each.fault or 'another is far cheaper'}",
                )
                for each in variants
            ),
        )
    if hint := tolerance_hint(context.dag, context.rewrites):
        print(hint)
