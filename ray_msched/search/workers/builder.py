"""From a candidate to a compiled library. This runs on a worker."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Protocol

from ray_msched.codegen import Program, generate
from ray_msched.database.record import NODE_FAILED
from ray_msched.errors import Error, MachineFault, tells_of_the_machine
from ray_msched.ir import ComputeDAG
from ray_msched.runtime import Artifact, BuildError, Measurement, compile_program, device_lock
from ray_msched.schedule import Schedule, Trace
from ray_msched.search.candidate import Candidate
from ray_msched.target import Target


class Builder(Protocol):
    def build(self, program: Program) -> Artifact:
        """An exception fails the trial. An OSError is the machine's fault, and any other the program's."""


class LocalBuilder:
    """Compiles on the machine where it is called. A CUDA kernel that spills heavily is not worth timing."""

    def __init__(self, timeout: float = 30.0, max_spilled_bytes: int = 256) -> None:
        self.timeout = timeout
        self.max_spilled_bytes = max_spilled_bytes

    def build(self, program: Program) -> Artifact:
        with device_lock().shared():
            artifact = compile_program(program, timeout=self.timeout)
        if artifact.spilled_bytes and artifact.spilled_bytes > self.max_spilled_bytes:
            raise BuildError(
                f"Each thread spills {artifact.spilled_bytes} bytes to local memory, and "
                f"LocalBuilder(max_spilled_bytes=) allows {self.max_spilled_bytes}."
            )
        return artifact


@dataclass(frozen=True)
class Built:
    """Has an artifact or a failure."""

    program: str | None
    seconds: float
    artifact: Artifact | None = None
    failure: Measurement | None = None


def replayed(dag: ComputeDAG, trace: Trace) -> Schedule:
    sch = Schedule(dag)
    trace.apply_to_schedule(sch)
    return sch


def build_candidate(builder: Builder, dag: ComputeDAG, target: Target, candidate: Candidate) -> Built:
    began, digest = time.monotonic(), None
    try:
        with device_lock().shared():
            program = generate(replayed(dag, candidate.trace), target)
        digest = program.digest
        artifact = builder.build(program)
        if not isinstance(artifact, Artifact):
            raise Error(f"{type(builder).__name__}.build returned {artifact!r}. Return an Artifact.")
    except Exception as error:
        status = "schedule_failed" if digest is None else "build_failed"
        status = NODE_FAILED if isinstance(error, MachineFault | OSError) else status
        return Built(digest, time.monotonic() - began, failure=failure(status, error))
    return Built(digest, time.monotonic() - began, artifact)


def failure(status: str, cause: Exception | str) -> Measurement:
    text = str(cause) if isinstance(cause, Error | str) else f"{type(cause).__name__}: {cause}"
    status = NODE_FAILED if tells_of_the_machine(text) else status
    return Measurement(status=status, seconds=None, error=text)  # type: ignore[arg-type]
