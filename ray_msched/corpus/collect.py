"""Measuring shards on this machine. One that exists is not measured again, so a run can be resumed."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cost_models import AnalyticModel, MlpModel
from ray_msched.corpus.drawn import drawn
from ray_msched.corpus.shards import Sample, Shard, make_folder, write_shard
from ray_msched.corpus.workloads import DRAWN, HELD_OUT, TRAINING
from ray_msched.errors import Error, MachineFault, tells_of_the_machine
from ray_msched.ir import ComputeDAG
from ray_msched.operators import workload
from ray_msched.runtime import Artifact, Measurer, Problem
from ray_msched.schedule import Schedule
from ray_msched.search import Candidate, LocalBuilder
from ray_msched.search.workers.builder import build_candidate
from ray_msched.space import TuneContext
from ray_msched.space.features import store_features
from ray_msched.space.presets import postprocs_for
from ray_msched.space.untuned import best_of_each_variant
from ray_msched.target import Target, available_cpus, probe_cpu
from ray_msched.target.isa import INSTRUCTION_SETS

HELD_OUT_SAMPLES = 200

_BATCH = 8
_ATTEMPTS = 30  # for each schedule wanted, before the space counts as exhausted
_PARENTS, _OFFSPRING = 5, 100
_CONTENDING, _PASSES = 1.5, 3  # times the best; for each timing of those within it
_NEAR_BEST = 1.2  # times the best, in a shard for training

_learned = functools.cache(MlpModel)


@dataclass(frozen=True)
class Assignment:
    dag: ComputeDAG
    target: Target
    is_held_out: bool
    round: int
    cache: str = "warm"

    @property
    def name(self) -> str:
        target = self.target
        where = f"{target.model}-{target.isa}-{target.threads}{'-cold' * (self.cache == 'cold')}"
        return f"{self.dag.structural_hash[:10]}-{where}-{self.round}"


def assignments(
    training: Sequence[ComputeDAG], held_out: Sequence[ComputeDAG], rounds: int, cache: str = "warm"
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
        *(Assignment(dag, here, True, 0, cache) for dag in held_out),
        *(
            Assignment(dag, turns[(number + round) % len(turns)], False, round, cache)
            for round in range(rounds)
            for number, dag in enumerate(training)
        ),
    ]


def shipped_assignments(rounds: int) -> list[Assignment]:
    """The listed workloads, and then the drawn ones, whose families take turns."""
    listed = assignments(list(map(workload, TRAINING)), list(map(workload, HELD_OUT)), rounds)
    return listed + drawn_assignments(rounds)


def drawn_assignments(rounds: int) -> list[Assignment]:
    found = []
    for family, (warm, cold) in DRAWN.items():
        dags = [drawn(family, seed) for seed in range(warm + cold)]
        for own in (assignments(dags[:warm], [], rounds), assignments(dags[warm:], [], rounds, "cold")):
            found += [(place / len(own), each) for place, each in enumerate(own)]
    return [each for _, each in sorted(found, key=lambda pair: pair[0])]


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
        postprocs = postprocs_for(assignment.target, assignment.cache)
        self._context = TuneContext(assignment.dag, assignment.target, postprocs=postprocs, seed=seed)
        self._problem = Problem(assignment.dag, seed)
        self._seen: set[int | str | None] = set()
        self._measured: list[tuple[Candidate, Artifact, float]] = []

    def run(self, count: int) -> Shard:
        """A held-out shard is all random. Most of any other lies where a search would go."""
        assignment = self._assignment
        random = HELD_OUT_SAMPLES if assignment.is_held_out else max(count // 4, 1)
        while (left := random - len(self._measured)) > 0 and (batch := self._sampled(min(left, _BATCH))):
            self._measure(batch, "random")
        if not assignment.is_held_out:
            self._search(count)
        if not self._measured:
            raise Error(f"No schedule of {assignment.dag.name} could be built. Tune it to see why.")
        times = self._timed_twice() if assignment.is_held_out else self._timed_well()
        samples = [
            Sample(each.trace.as_json(), each.origin, first, second)
            for (each, _, _), (first, second) in zip(self._measured, times, strict=True)
        ]
        return Shard(assignment.dag, assignment.target, samples, assignment.is_held_out)

    def _search(self, count: int) -> None:
        """First what each model would choose unaided, since its worst mistakes are there."""
        for pretrained in (True, False):
            if (left := count - len(self._measured)) > 0:
                chosen = best_of_each_variant(self._context, pretrained, effort=0.5)
                self._measure(self._new(chosen, left), "default")
        for order in itertools.cycle([_disputed, _favourites, None]):
            left = count - len(self._measured)
            if left <= 0 or not (batch := self._bred(min(left, _BATCH), order)):
                break
            self._measure(batch, "bred")

    def _timed_twice(self) -> Sequence[tuple[float, float | None]]:
        times = [[seconds, self._time(artifact)] for _, artifact, seconds in self._measured]
        self._time_again(times, _CONTENDING, 2 * (_PASSES - 1))
        return [(statistics.median(each[::2]), statistics.median(each[1::2])) for each in times]

    def _timed_well(self) -> Sequence[tuple[float, float | None]]:
        times = [[seconds] for _, _, seconds in self._measured]
        self._time_again(times, _NEAR_BEST, _PASSES - 1)
        return [(statistics.median(each), None) for each in times]

    def _time_again(self, times: list[list[float]], reach: float, passes: int) -> None:
        """Noise comes in slow waves, so the contenders' timings come from separate passes."""
        bound = reach * min(map(min, times))
        contenders = [place for place, own in enumerate(times) if min(own) < bound]
        for _ in range(passes):
            self._context.rng.shuffle(contenders)
            for place in contenders:
                times[place].append(self._time(self._measured[place][1]))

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

    def _bred(self, count: int, order: Callable[[list[np.ndarray]], np.ndarray] | None) -> list[Schedule]:
        """Mutants of the fastest so far: the first in an order, or any."""
        context = self._context
        parents = [each.trace for each, _, _ in sorted(self._measured, key=lambda row: row[2])[:_PARENTS]]
        mutants = (context.mutate(context.rng.choice(parents)) for _ in itertools.count())
        if not parents:
            return []
        pool = self._new((each and each[0] for each in mutants), _OFFSPRING if order else count)
        if not (order and pool):
            return pool
        return [
            pool[place]
            for place in order([store_features(sch.state, context.target) for sch in pool])[:count]
        ]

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
        measurement = self._measurer.measure(
            self._problem, artifact, best_seconds=known, cache=self._assignment.cache
        )
        if measurement.status == "node_failed" or tells_of_the_machine(measurement.error or ""):
            raise MachineFault(
                f"{measurement.error}\nFix: repair the machine. The same command then resumes."
            )
        return measurement.seconds or math.inf


def _favourites(features: list[np.ndarray]) -> np.ndarray:
    """Every other one, since neighbours in the order are often twins."""
    return np.argsort(-_learned().predict(features))[::2]


def _disputed(features: list[np.ndarray]) -> np.ndarray:
    """Those that one model rates near its best and the other does not."""
    lags = [each.max() - each for each in (_learned().predict(features), AnalyticModel().predict(features))]
    return np.argsort(3 * np.minimum(*lags) - np.maximum(*lags))
