"""From what a user wrote to a complete target."""

from __future__ import annotations

from dataclasses import replace

from ray_msched.errors import Error
from ray_msched.target.probe import can_run, probe_cpu
from ray_msched.target.spec import parse_spec, thread_count
from ray_msched.target.target import NO_CUDA, Target


def resolve_target(spec: str | Target | None = None, threads: int | None = None) -> Target:
    """Complete `spec` from this machine.

    One that this machine can run, and that names no other model, takes this machine's model and
    caches. Any other gets typical caches, which is enough to generate and export source.
    """
    threads = None if threads is None else thread_count(threads)
    if isinstance(spec, Target):
        return replace(spec, threads=threads or spec.threads)
    stated = parse_spec("cpu" if spec is None else spec)
    if stated.kind != "cpu":
        raise Error(NO_CUDA)
    if threads and stated.threads not in (None, threads):
        raise Error(f"The target {spec!r} disagrees with threads={threads}. State the thread count once.")
    here = probe_cpu()
    target = replace(here, isa=stated.isa or here.isa, threads=threads or stated.threads or here.threads)
    if can_run(target) and stated.model in (None, here.model):
        return target
    return Target("cpu", target.isa, stated.model or Target.model, target.threads)
