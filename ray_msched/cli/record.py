"""`ray-msched record`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ray_msched.cli import common
from ray_msched.tuning.options import Options


@common.with_flags(
    "seed", "threads", "address", "cache", "wait_for_nodes", "space", *common.SPACE_PARTS, "builder", "runner"
)
def record(
    spec: common.Spec,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets a Parquet file for the space.")],
    limit: Annotated[int, typer.Option(min=1, help="The most programs that the space may keep.")] = 1000,
    target: common.TargetName = "cpu",
    **given: Any,
) -> None:
    """Narrow a workload's space and measure all of it, for experiments to replay."""
    from ray_msched.experiment.recording import record_spaces
    from ray_msched.tuning.progress import duration

    options = Options(**common.with_default_parts(given))
    for path, space in record_spaces(spec, target, limit, out.expanduser(), options, _report):
        failed = len({each.program or each.trace for each in space.recordings if each.status != "ok"})
        print(
            f"{path}: {space.programs} programs of {space.dag.name} on {space.target}, "
            f"{failed} failed, the best {duration(space.optimum_seconds)}"
        )


def _report(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
