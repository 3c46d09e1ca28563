"""Kernels without tuning: the best in a database, one carried over from a near miss, or a default."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ray_msched.codegen import Program, generate
from ray_msched.codegen.generate import generate_bands
from ray_msched.database import Database, Record
from ray_msched.database.rows import check_cache
from ray_msched.database.traces import schedule_of
from ray_msched.errors import Error, NotTuned
from ray_msched.ir import ComputeDAG
from ray_msched.ir.bands import bands_of
from ray_msched.operators import workload
from ray_msched.runtime import Artifact, Kernel, Problem, check_kernel, compile_program, device_lock
from ray_msched.runtime.measure.verify import WrongResult
from ray_msched.schedule import Schedule
from ray_msched.search.transfer import Neighbourhood
from ray_msched.space import TuneContext, default_schedule
from ray_msched.target import Target, can_run, resolve_target
from ray_msched.tuning.options import DEFAULT_DB

_MISSES_LISTED = 5
_RUNNERS_UP = 16  # tried in turn, should this version refuse the best or get it wrong


@dataclass(frozen=True)
class Choice:
    """A schedule and its source. `record` is None for an untuned one.

    With sizes, `narrower` has the choices for the other bands, and the program holds them all.
    """

    schedule: Schedule
    program: Program
    record: Record | None = None
    narrower: tuple[Choice, ...] = ()


def joined(choices: Sequence[Choice]) -> Choice:
    """One for each of some bands, the widest first."""
    widest, *narrower = choices
    if not narrower:
        return widest
    program = generate_bands([each.schedule for each in choices], widest.program.target)
    return replace(widest, program=program, narrower=tuple(narrower))


def load(
    dag: ComputeDAG | str,
    db: str | os.PathLike[str] = DEFAULT_DB,
    *,
    target: str | Target | None = None,
    threads: int | None = None,
    cache: str = "warm",
) -> Kernel:
    """The best kernel that `db` has for this machine, or for `target`. Raises NotTuned if it has none."""
    dag = as_dag(dag)
    return Kernel(_compiled(best_choice(dag, db, target, threads, cache).program), dag, measured=True)


def build(
    dag: ComputeDAG | str | Schedule,
    *,
    db: str | os.PathLike[str] | None = None,
    target: str | Target | None = None,
    threads: int | None = None,
) -> Kernel:
    """A kernel with no tuning or, given a Schedule, the kernel of that schedule.

    With `db` it is what `load` gives or, failing that, the best schedule of the nearest workload or device
    there, repaired and checked. `kernel.measured` tells the two apart.
    """
    if isinstance(dag, Schedule):
        if db is not None:
            raise Error("A Schedule is built as it is. Leave out db, or pass its DAG.")
        return Kernel(_compiled(generate(dag, resolve_target(target, threads))), dag.dag)
    dag = as_dag(dag)
    if db is not None:
        with suppress(NotTuned):
            return load(dag, db, target=target, threads=threads)
        resolved = resolve_target(target, threads)
        choices = [_transferred(band, db, resolved) or _default(band, resolved) for band in bands_of(dag)]
        return Kernel(_compiled(joined(choices).program), dag)
    return Kernel(_compiled(untuned_choice(dag, target, threads).program), dag)


def _transferred(dag: ComputeDAG, db: str | os.PathLike[str], target: Target) -> Choice | None:
    problem = Problem(dag)
    with _opened(db) as database:
        for schedule in Neighbourhood(database).schedules(TuneContext(dag, target)):
            program = generate(schedule, target)
            with suppress(WrongResult):
                check_kernel(Kernel(_compiled(program), dag), problem)
                return Choice(schedule, program)
    return None


def _opened(db: str | os.PathLike[str]) -> Database:
    if not Path(db).expanduser().exists():
        raise NotTuned(f"There is no database {db}. Tune first, or name the file that tuning wrote.")
    return Database(db, readonly=True)


def as_dag(dag: object) -> ComputeDAG:
    if isinstance(dag, str):
        return workload(dag)
    if not isinstance(dag, ComputeDAG):
        raise Error(
            f"Expected a ComputeDAG or a workload's name, not a {type(dag).__name__}. "
            "Write ms.ComputeDAG(inputs, outputs), or a name such as 'matmul:m=64,n=64,k=64'."
        )
    return dag


def untuned_choice(dag: ComputeDAG, target: str | Target | None, threads: int | None) -> Choice:
    resolved = resolve_target(target, threads)
    return joined([_default(band, resolved) for band in bands_of(dag)])


def _default(dag: ComputeDAG, target: Target) -> Choice:
    schedule = default_schedule(dag, target)
    return Choice(schedule, generate(schedule, target))


def best_choice(
    dag: ComputeDAG, db: str | os.PathLike[str], target: str | Target | None, threads: int | None, cache: str
) -> Choice:
    """A band that has no record is left to the next wider one."""
    choices = [best_of_band(dag, db, target, threads, cache)]
    for band in bands_of(dag)[1:]:
        with suppress(NotTuned):
            choices.append(best_of_band(band, db, choices[0].program.target, None, cache))
    return joined(choices)


def best_of_band(
    dag: ComputeDAG, db: str | os.PathLike[str], target: str | Target | None, threads: int | None, cache: str
) -> Choice:
    here = resolve_target(target, threads)
    check_cache(cache, or_replayed=False)
    with _opened(db) as database:
        keys = usable_hashes(database, dag)
        stored = list({each.key: each for key in keys for each in database.targets(key)}.values())
        chosen = _stored_target(stored, target, threads, here)
        if chosen and chosen.key == here.key:  # an old record's target lists no extensions
            chosen = replace(chosen, extensions=here.extensions)
        found = [
            each for key in keys if chosen for each in database.top_k(key, chosen, _RUNNERS_UP, cache=cache)
        ]
        records = (
            sorted(found, key=lambda record: (record.confirmed_seconds is None, record.best_estimate))
            if len(keys) > 1
            else found
        )
    refusal = ""
    for record in records:
        assert chosen is not None
        try:
            schedule = schedule_of(record, dag)
            program = generate(schedule, chosen)
        except Error as error:
            refusal = f" Its records cannot be used: {error}"
            continue
        # Only a final compares the whole output.
        is_proven = record.confirmed_seconds is not None and program.digest == record.program
        try:
            if not is_proven and can_run(chosen):
                check_kernel(Kernel(_compiled(program), dag), Problem(dag))
        except WrongResult as error:
            refusal = f" Its records fail their check: {error}"
            continue
        return Choice(schedule, program, record)
    with _opened(db) as database:
        near = Neighbourhood(database).near_misses(dag, chosen or here, cache=cache)
    others = "".join(f"\n  {each.name}" for each in stored if not chosen or each.key != chosen.key)
    misses = "".join(f"\n  {each.dag.name} on {each.target}" for each in near[:_MISSES_LISTED])
    raise NotTuned(
        f"{db} has no working kernel for {dag.name} on {chosen or here}.{refusal} Tune it there first."
        + (f" It has records for:{others}" if others else "")
        + (f"\nms.build(dag, db=...) starts from the first of these near misses:{misses}" if misses else "")
    )


def usable_hashes(database: Database, dag: ComputeDAG) -> list[str]:
    """The DAG's own, and those of the same computation with a stricter tolerance."""
    stricter = (
        [None, *(each for each in database.tolerances() if each < dag.tolerance)] if dag.tolerance else []
    )
    hashes = (dag.with_tolerance(each).structural_hash for each in stricter)
    return [dag.structural_hash, *filter(database.has_workload, hashes)]


def _stored_target(
    stored: list[Target], spec: str | Target | None, threads: int | None, here: Target
) -> Target | None:
    if isinstance(spec, str) and spec.strip().lower() not in ("cpu", "cuda"):
        found = [target for target in stored if target.matches(spec) and threads in (None, target.threads)]
        # Among one processor's thread counts, a name means what it meant to `tune`.
        is_one_kind = len({(target.model, target.isa) for target in found}) == 1
        if len(found) > 1 and not (is_one_kind and any(target.key == here.key for target in found)):
            choices = "".join(f"\n  {target.name}" for target in found)
            raise Error(f"The target {spec} is ambiguous in this database. Name one of:{choices}")
        if len(found) == 1:
            return found[0]
    return next((target for target in stored if target.key == here.key), None)


def _compiled(program: Program) -> Artifact:
    with device_lock().shared():
        return compile_program(program)
