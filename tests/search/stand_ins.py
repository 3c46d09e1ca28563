"""Small spaces, and a builder and runners that neither compile nor time, for testing the search itself."""

import math
import time
import zlib

import ray_msched as ms
from ray_msched.database import Database
from ray_msched.runtime import Artifact, Measurement
from ray_msched.space import ScheduleFn

MATMUL = "matmul:m=96,n=64,k=128"


def _tiles(sch):
    i, j, k = sch.get_loops(sch.get_stage(0))
    rows = sch.sample_categorical([1, 2, 3, 4, 6, 8])
    columns = sch.sample_categorical([4, 8, 16, 32])
    depth = sch.sample_categorical([2, 4, 8, 16, 32, 64])
    blocks = sch.sample_categorical([1, 2, 4])
    i0, i1, i2 = sch.split(i, [None, blocks, rows])
    j0, j1 = sch.split(j, [None, columns])
    k0, k1 = sch.split(k, [None, depth])
    sch.reorder(i0, j0, k0, i1, k1, i2, j1)
    sch.unroll(i2)
    sch.vectorize(j1)


TILES = ScheduleFn(_tiles)


def splits(*factors):
    """A space with one schedule for each factor."""

    def split(sch):
        i, _, _ = sch.get_loops(sch.get_stage(0))
        sch.split(i, [None, sch.sample_categorical(list(factors))])

    return ScheduleFn(split)


def choices(trace):
    return list(trace.named_decisions().values())


class NoCompiler:
    def build(self, program):
        return Artifact(program, b"", b"", openmp=False)


class Replaying:
    """Each program always takes the same made-up time."""

    def __init__(self, pause=0.0):
        self.pause = pause

    def run(self, job):
        time.sleep(self.pause)
        return Measurement("ok", 1e-3 * (1 + zlib.crc32(job.artifact.program.source.encode()) / 2**32))


class OddMachine:
    """Likes tiles of 3 rows by 4 columns, 8 deep, which no roofline would guess."""

    def run(self, job):
        rows, columns, depth, blocks = choices(job.trace)[:4]
        misfit = abs(math.log2(rows / 3)) + math.log2(columns / 4) + abs(math.log2(depth / 8)) / 2
        return Measurement("ok", 1e-3 * (1 + misfit + 0.01 * blocks))


QUICK = {
    "space": TILES,
    "postprocs": [],
    "cost_model": "analytic",
    "builder": NoCompiler,
    "runner": Replaying,
}


def simulate(db, workload=MATMUL, **options):
    return ms.tune(workload, db=db, **(QUICK | {"address": "in-process"} | options))


def rows_of(db, result):
    with Database(db, readonly=True) as database:
        return list(database.records(result.dag, result.target, run=result.run))
