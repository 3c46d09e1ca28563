"""The program for each subgraph of a model: tuned where a database has it, and else the default."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ray_msched.codegen import Program
from ray_msched.codegen.generate import generate_bands
from ray_msched.database import Database
from ray_msched.errors import NotTuned
from ray_msched.ir import ComputeDAG, Reduce
from ray_msched.ir.bands import bands_of
from ray_msched.ir.walk import reads
from ray_msched.pytorch.plan import Plan
from ray_msched.schedule import Schedule
from ray_msched.space import TuneContext
from ray_msched.space.postprocs.layout import Prefetch
from ray_msched.space.untuned import best_of_each_variant
from ray_msched.target import Target
from ray_msched.tuning.kernels import best_of_band, usable_hashes

COMPILE_SECONDS = 1800


def is_out_of_cache(plan: Plan, target: Target) -> bool:
    """Whether a weight will have left the caches by the time that it is read again."""
    return sum(each.bytes for each in plan.memories("weight")) > target.l3_bytes


def programs_for(
    dags: Iterable[ComputeDAG], db: str | os.PathLike[str] | None, target: Target, is_cold: bool
) -> dict[str, Program]:
    """By structural hash. If `is_cold`, records that were timed out of cache come first, and all prefetch."""
    distinct = {dag.structural_hash: dag for dag in dags}
    modes = ("cold", "warm") if is_cold else ("warm", "cold")

    def schedule(band: ComputeDAG) -> Schedule:
        sch = _tuned(band, db, target, modes) or _default(band, target)
        if is_cold:
            Prefetch().apply(sch)
        return sch

    return {key: generate_bands(list(map(schedule, bands_of(dag))), target) for key, dag in distinct.items()}


def has_records(database: Database, dag: ComputeDAG, target: Target) -> bool:
    return any(
        database.top_k(key, target, 1, cache=mode)
        for key in usable_hashes(database, dag)
        for mode in ("warm", "cold")
    )


def _tuned(
    dag: ComputeDAG, db: str | os.PathLike[str] | None, target: Target, modes: Iterable[str]
) -> Schedule | None:
    if db is None or not Path(db).expanduser().exists():
        return None
    with Database(db, readonly=True) as database:
        keys = usable_hashes(database, dag)
        modes = [mode for mode in modes if any(database.top_k(key, target, 1, cache=mode) for key in keys)]
    for mode in modes:
        with suppress(NotTuned):
            return best_of_band(dag, db, target, None, mode).schedule
    return None


def _default(dag: ComputeDAG, target: Target) -> Schedule:
    """Without a product there are few choices that matter, so the search is short."""
    has_product = any(isinstance(each.body, Reduce) and len(reads(each.body)) > 1 for each in dag.stages)
    return best_of_each_variant(TuneContext(dag, target), effort=1 if has_product else 0.1)[0]
