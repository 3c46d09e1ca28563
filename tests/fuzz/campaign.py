"""Makes programs from seeds, runs them in batches, and compares them with the reference."""

import json
import traceback
from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from random import Random
from unittest import mock

from ray_msched.codegen import generate, long_sums
from ray_msched.codegen.c import sharing
from ray_msched.codegen.generate import generate_bands
from ray_msched.ir.bands import bands_of
from ray_msched.schedule import Schedule, Trace
from ray_msched.schedule.instruction import KINDS
from ray_msched.target import Target, probe_cpu, resolve_target
from tests.cuda.emulation import ORDERS, Emulation
from tests.fuzz.dags import exact_reduction, random_case
from tests.fuzz.patterns import pattern_case
from tests.fuzz.schedules import GPU_KINDS, PATTERN_KINDS, from_primitives, from_space
from tests.fuzz.sizes import samples, with_sizes
from tests.fuzz.standalone import Executable, Failure, Toolchain

BATCH = 12
PROGRAMS_IN_CI = 108
PATTERNS = 1_200_000  # from this seed on, computations are those of patterns.py
SIZES = 2 * PATTERNS  # and from this one on, the same two kinds have sizes
_PER_DAG = 3  # programs that share a DAG and its reference; the last comes from the default space
_USUAL_SOURCE_BYTES = 8000  # most longer programs are drawn again, since they would take nearly all the time
_X86 = ("x86-64-v3", "x86-64-v2", "x86-64-v3", "x86-64", "x86-64-v4")


@dataclass
class Report:
    kinds: set
    programs: int = 0
    uses: Counter = field(default_factory=Counter)
    failures: list = field(default_factory=list)

    @property
    def unused(self):
        return [kind for kind in sorted(self.kinds) if not self.uses[kind]]


class Case:
    """All of it follows from the seed and the instruction set."""

    def __init__(self, seed, isa):
        self.seed, self.isa = seed, isa
        self.dag = self.sch = None

    def prepare(self, references):
        family = self.seed // _PER_DAG
        is_pattern = self.seed % SIZES >= PATTERNS
        is_tiled = family % 4 == 1 and not is_pattern
        if family not in references:
            dag, inputs = (pattern_case if is_pattern else exact_reduction if is_tiled else random_case)(
                Random(family)
            )
            dag = with_sizes(dag, Random(family)) if self.seed >= SIZES else dag
            references[family] = dag, list(samples(dag, inputs, Random(family)))
        self.dag, self.samples = references[family]
        rng = Random(f"schedule {self.seed}")
        is_gpu, threads = self.isa.startswith("sm_"), rng.randint(1, 3)
        self.target = resolve_target(f"cuda:{self.isa}") if is_gpu else Target(isa=self.isa, threads=threads)
        self.runs = ORDERS if is_gpu else (threads,)
        is_sampled = self.seed % _PER_DAG == _PER_DAG - 1 and not is_tiled
        allowed = _USUAL_SOURCE_BYTES * (6 if rng.random() < (0.25 if is_sampled else 0.04) else 1 + is_tiled)
        allowed *= 3 if is_pattern else 1
        for attempt in count():
            self.sch = (
                from_space(self.dag, self.target, rng)
                if is_sampled
                else from_primitives(self.dag, rng, is_gpu, is_tiled, self.target if is_pattern else None)
            )
            self.program = self.generated(self.sch)
            if len(self.program.source) < allowed * 1.5**attempt:
                break
        if self.generated(_replayed(self.sch)).source != self.program.source:
            raise Failure("its trace replays to another source")
        if self.dag.sizes and self.seed % 5 == 0:
            narrower = [from_primitives(band, rng, is_gpu, False) for band in bands_of(self.dag)[1:]]
            self.program = generate_bands([self.sch, *narrower], self.target)

    def generated(self, sch):
        """These programs are too short to be shared in pieces or summed in blocks, so half are made to."""
        if self.seed % 2:
            return generate(sch, self.target)
        with (
            mock.patch.object(sharing, "_LEAST_OPERATIONS_PER_THREAD", 0),
            mock.patch.multiple(long_sums, BLOCK=2, BLOCK_OF_A_PRODUCT=5),
        ):
            return generate(sch, self.target)

    def check(self, executable, number):
        for threads in self.runs:
            for sample in self.samples:
                self.check_once(executable, number, threads, *sample)

    def check_once(self, executable, number, threads, sizes, inputs, reference):
        # All ones is a NaN, which spreads; the other poison shows where a NaN or -1 would be right.
        poison = (0xFF, 0xFF, 0x5B)[self.seed // _PER_DAG % 3]
        status, outputs = executable.run(number, inputs, threads, poison, sizes)
        if reference is None:
            if not status:
                raise Failure("an index out of range was not reported")
            return
        if status:
            raise Failure(f"every index is in range, yet: {self.program.index_errors[status - 1]}")
        for expected, output in zip(reference, outputs, strict=True):
            if mismatch := expected.mismatch(output):
                raise Failure(f"{mismatch} {sizes or ''}")

    def describe(self, error):
        cause = str(error) if isinstance(error, Failure) else "".join(traceback.format_exception(error))
        parts = [f"FAILED: --seed {self.seed} --programs 1 --target {self.isa}", cause, self.dag]
        parts += [self.sch.trace.simplified(), self.sch] if self.sch else []
        return "\n\n".join(map(str, parts))


def run_campaign(seed, programs, isa=None, compiler=None, sanitize=False):
    """Programs `seed`, `seed + 1` and so on. Without `isa`, batches take the sets in turn."""
    is_gpu = (isa or "").startswith("sm_")
    # Random steps never lay out a matrix fragment, so tensorize has tests of its own.
    kinds = PATTERN_KINDS if seed % SIZES >= PATTERNS else set(KINDS) - PATTERN_KINDS
    report = Report(kinds - ({"tensorize", "slide"} if is_gpu else GPU_KINDS))
    turns = [Toolchain(isa, compiler, sanitize)] if isa else present_toolchains(compiler, sanitize)
    for start in range(seed, seed + programs, BATCH):
        toolchain = turns[start // BATCH % len(turns)]
        cases, references = [], {}
        for each in range(start, min(start + BATCH, seed + programs)):
            case = Case(each, toolchain.isa)
            report.programs += 1
            try:
                case.prepare(references)
            except Exception as error:
                report.failures.append(case.describe(error))
                continue
            report.uses.update(step.kind for step in case.sch.trace.simplified().instructions)
            cases.append(case)
        run_batch(cases, toolchain, report)
    return report


def present_toolchains(compiler=None, sanitize=False):
    """This processor's own set stands in for one whose tools are absent."""
    own = Toolchain(probe_cpu().isa, compiler, sanitize)
    wanted = [Toolchain(isa, compiler, sanitize) for isa in _X86] if own.architecture == "x86_64" else [own]
    return [each if all(tool.is_present for tool in each.tools()) else own for each in wanted]


def run_batch(cases, toolchain, report):
    if not cases:
        return
    try:
        programs = [case.program for case in cases]
        with (
            Emulation(programs)
            if programs[0].target.kind == "cuda"
            else Executable(programs, toolchain) as executable
        ):
            for number, case in enumerate(cases):
                try:
                    case.check(executable, number)
                except Failure as error:
                    report.failures.append(case.describe(error))
    except Failure as error:
        if len(cases) == 1:
            report.failures.append(cases[0].describe(error))
        else:
            run_batch(cases[: len(cases) // 2], toolchain, report)
            run_batch(cases[len(cases) // 2 :], toolchain, report)


def _replayed(sch):
    """The same schedule by way of its JSON, and then of its Python."""
    loaded, retyped = Schedule(sch.dag), Schedule(sch.dag)
    Trace.from_json(json.loads(json.dumps(sch.trace.as_json()))).apply_to_schedule(loaded)
    exec(loaded.trace.as_python(), {"sch": retyped})
    if not str(sch) == str(loaded) == str(retyped) or sch.fingerprint() != retyped.fingerprint():
        raise Failure("its trace replays to another loop nest")
    return retyped
