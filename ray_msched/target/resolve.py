"""From what a user wrote to a complete target."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ray_msched.errors import Error
from ray_msched.target.gpu_kinds import typical_limits
from ray_msched.target.isa import extensions_of
from ray_msched.target.probe import can_run, probe_cpu
from ray_msched.target.probe_gpu import probe_gpus, usable_gpus
from ray_msched.target.spec import Spec, parse_spec, thread_count
from ray_msched.target.target import GpuTarget, Target


def resolve_target(spec: str | Target | None = None, threads: int | None = None) -> Target:
    """Complete `spec` from this machine.

    One that this machine can run, and that names no other model, takes this machine's model and
    caches. Any other gets typical caches, which is enough to generate and export source.
    `threads` applies to processors only.
    """
    threads = None if threads is None else thread_count(threads)
    if isinstance(spec, Target):
        return replace(spec, threads=threads) if threads and spec.kind == "cpu" else spec
    stated = parse_spec("cpu" if spec is None else spec)
    if stated.kind == "cuda":
        return _resolve_gpu(stated)
    if threads and stated.threads not in (None, threads):
        raise Error(f"The target {spec!r} disagrees with threads={threads}. State the thread count once.")
    here = probe_cpu()
    isa = stated.isa or here.isa
    # An instruction set alone promises a kernel that any processor with that set can run.
    is_this_one = stated.isa is None or stated.model == here.model
    extensions = stated.extensions or extensions_of(isa, here.extensions if is_this_one else ())
    target = replace(here, isa=isa, threads=threads or stated.threads or here.threads, extensions=extensions)
    if can_run(target) and stated.model in (None, here.model):
        return target
    return Target("cpu", target.isa, stated.model or Target.model, target.threads, extensions=extensions)


def check_target(spec: str | Target | None, threads: int | None = None) -> None:
    """Refuse a malformed name, but not one that only another machine could complete."""
    if not (isinstance(spec, str) and parse_spec(spec).kind == "cuda"):
        resolve_target(spec, threads)


def _resolve_gpu(stated: Spec) -> Target:
    for gpu in usable_gpus() if stated.isa else probe_gpus():
        if stated.isa in (None, gpu.target.isa) and stated.model in (None, gpu.target.model):
            return gpu.target
    if stated.isa is None:
        raise Error(f"This machine has no {stated.model}. Name its architecture too, as in cuda:sm_90.")
    limits: dict[str, Any] = typical_limits(stated.isa)
    return GpuTarget(isa=stated.isa, model=stated.model or Target.model, **limits)
