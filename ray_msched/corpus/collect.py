"""Measuring shards on this machine. One that exists is not measured again, so a run can be resumed."""

from __future__ import annotations

import itertools
import math
import statistics
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cost_models import AnalyticModel, CostModel, MlpModel
from ray_msched.corpus.shards import Sample, Shard, make_folder, write_shard
from ray_msched.errors import Error, MachineFault, tells_of_the_machine
from ray_msched.ir import ComputeDAG
from ray_msched.runtime import Artifact, Measurer, Problem
from ray_msched.schedule import Schedule
from ray_msched.search import Candidate, LocalBuilder
from ray_msched.search.workers.builder import build_candidate
from ray_msched.space import TuneContext
from ray_msched.space.features import store_features
from ray_msched.target import Target, available_cpus, probe_cpu
from ray_msched.target.isa import INSTRUCTION_SETS

HELD_OUT_SAMPLES = 200

_BATCH = 12
_ATTEMPTS = 30  # for each schedule wanted, before the space counts as exhausted
_PARENTS, _OFFSPRING = 5, 100
_CONTENDING, _PASSES = 1.5, 3  # times the best; for each timing of those within it


@dataclass(frozen=True)
class Assignment:
    dag: ComputeDAG
    target: Target
    is_held_out: bool
    round: int

    @property
    def name(self) -> str:
        target = self.target
        return f"{self.dag.structural_hash[:10]}-{target.model}-{target.isa}-{target.threads}-{self.round}"


def assignments(
    training: Sequence[ComputeDAG], held_out: Sequence[ComputeDAG], rounds: int
) -> list[Assignment]:
    """Half the shards are for this machine as it is, and the rest for fewer threads or narrower vectors."""
    here = probe_cpu()
    own = INSTRUCTION_SETS[here.isa]
    narrower = [
        isa.name
        for isa in INSTRUCTION_SETS.values()
        if own.includes(isa) and isa.vector_bytes < own.vector_bytes
    ]
    older = replace(here, isa=narrower[-1]) if narrower else here
    turns = (here, replace(here, threads=max(1, here.threads // 2)), here, older)
    return [
        *(Assignment(dag, here, True, 0) for dag in held_out),
        *(
            Assignment(dag, turns[(number + round) % len(turns)], False, round)
            for round in range(rounds)
            for number, dag in enumerate(training)
        ),
    ]


def collect(todo: Iterable[Assignment], folder: Path, samples: int) -> Iterator[tuple[Path, Shard]]:
    """Each new shard, as it is written."""
    make_folder(folder)
    with Measurer() as measurer, ThreadPoolExecutor(available_cpus()) as pool:
        for assignment in todo:
            path = folder / f"{assignment.name}.parquet"
            if not path.exists():
                shard = _Collector(assignment, measurer, pool).run(samples)
                write_shard(shard, path)
                yield path, shard


class _Collector:
    def __init__(self, assignment: Assignment, measurer: Measurer, pool: ThreadPoolExecutor) -> None:
        self._assignment, self._measurer, self._pool = assignment, measurer, pool
        seed = zlib.crc32(assignment.name.encode())
        self._context = TuneContext(assignment.dag, assignment.target, seed=seed)
        self._problem = Problem(assignment.dag, seed)
        self._seen: set[int | str | None] = set()
        self._measured: list[tuple[Candidate, Artifact, float]] = []

    def run(self, count: int) -> Shard:
        """A held-out shard is all random. Half of any other is bred, to show where a search would go."""
        assignment = self._assignment
        random = HELD_OUT_SAMPLES if assignment.is_held_out else count // 2
        while (left := random - len(self._measured)) > 0 and (batch := self._sampled(min(left, _BATCH))):
            self._measure(batch, "random")
        for model in itertools.cycle([MlpModel(), AnalyticModel(), None]):
            left = 0 if assignment.is_held_out else count - len(self._measured)
            if left <= 0 or not (batch := self._bred(min(left, _BATCH), model)):
                break
            self._measure(batch, "bred")
        if not self._measured:
            raise Error(f"No schedule of {assignment.dag.name} could be built. Tune it to see why.")
        times = self._timed_twice() if assignment.is_held_out else [(row[2], None) for row in self._measured]
        samples = [
            Sample(each.trace.as_json(), each.origin, first, second)
            for (each, _, _), (first, second) in zip(self._measured, times, strict=True)
        ]
        return Shard(assignment.dag, assignment.target, samples, assignment.is_held_out)

    def _timed_twice(self) -> Sequence[tuple[float, float | None]]:
        """Noise comes in slow waves, so both timings of a contender are medians over separate passes."""
        times = [[seconds, self._time(artifact)] for _, artifact, seconds in self._measured]
        bound = _CONTENDING * min(map(min, times))
        contenders = [place for place, pair in enumerate(times) if min(pair) < bound]
        for _ in range(2 * (_PASSES - 1)):
            self._context.rng.shuffle(contenders)
            for place in contenders:
                times[place].append(self._time(self._measured[place][1]))
        return [(statistics.median(each[::2]), statistics.median(each[1::2])) for each in times]

    def _new(self, attempts: Iterable[Schedule | None], count: int) -> list[Schedule]:
        found: dict[int, Schedule] = {}
        for sch in filter(None, itertools.islice(attempts, _ATTEMPTS * min(count, _BATCH))):
            if (key := sch.fingerprint()) not in self._seen:
                found[key] = sch
                if len(found) == count:
                    break
        return list(found.values())

    def _sampled(self, count: int) -> list[Schedule]:
        return self._new((self._context.sample() for _ in itertools.count()), count)

    def _bred(self, count: int, model: CostModel | None) -> list[Schedule]:
        """Mutants of the fastest so far: those that a model likes best, or any."""
        context = self._context
        parents = [each.trace for each, _, _ in sorted(self._measured, key=lambda row: row[2])[:_PARENTS]]
        mutants = (context.mutate(context.rng.choice(parents)) for _ in itertools.count())
        pool = (
            self._new((each and each[0] for each in mutants), _OFFSPRING if model else count)
            if parents
            else []
        )
        if not (model and pool):
            return pool
        scores = model.predict([store_features(sch.state, context.target) for sch in pool])
        return [pool[place] for place in np.argsort(-scores)[: 2 * count : 2]]

    def _measure(self, schedules: list[Schedule], origin: str) -> None:
        context, candidates = self._context, [Candidate.of(sch, origin) for sch in schedules]
        self._seen.update(each.fingerprint for each in candidates)
        builds = self._pool.map(
            lambda each: build_candidate(LocalBuilder(), context.dag, context.target, each), candidates
        )
        for candidate, built in list(zip(candidates, builds, strict=True)):
            if built.artifact and built.program not in self._seen:
                self._seen.add(built.program)
                self._measured.append((candidate, built.artifact, self._time(built.artifact)))

    def _time(self, artifact: Artifact) -> float:
        best = min((seconds for _, _, seconds in self._measured), default=math.inf)
        known = best if best < math.inf else None
        measurement = self._measurer.measure(self._problem, artifact, best_seconds=known)
        if measurement.status == "node_failed" or tells_of_the_machine(measurement.error or ""):
            raise MachineFault(
                f"{measurement.error}\nFix: repair the machine. The same command then resumes."
            )
        return measurement.seconds or math.inf
