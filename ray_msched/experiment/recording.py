"""Recording a workload's space on each target that a spec names."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

from ray_msched.cluster import choose_targets, connect
from ray_msched.corpus.recorded import RecordedSpace, write_space
from ray_msched.corpus.recording import record_space
from ray_msched.corpus.shards import make_folder
from ray_msched.search import LocalBuilder, LocalRunner, Settings
from ray_msched.target.resolve import check_target
from ray_msched.tuning.kernels import as_dag
from ray_msched.tuning.options import Options
from ray_msched.tuning.parts import make_part
from ray_msched.tuning.signals import unwinding_on_signals
from ray_msched.tuning.tasks import make_context


def record_spaces(
    workload: str, targets: str, limit: int, folder: Path, options: Options, report: Callable[[str], None]
) -> Iterator[tuple[Path, RecordedSpace]]:
    dag = as_dag(workload)
    check_target(targets, options.threads)
    builder = make_part(options.builder or LocalBuilder, "builder", ["build"])
    runner = make_part(options.runner or LocalRunner, "runner", ["run"])
    make_folder(folder)
    with unwinding_on_signals(), connect(options.address, parts=[builder, runner]) as workers:
        for target in choose_targets(workers, targets, options.threads, options.wait_for_nodes):
            context, settings = make_context(options, dag, target), Settings(cache=options.cache)
            space = record_space(context, limit, workers, builder, runner, settings, report)
            device = f"{target.model}-{target.isa}-{target.threads}".replace("/", "-")
            path = folder / f"{dag.structural_hash[:10]}-{device}.parquet"
            write_space(space, path)
            yield path, space
