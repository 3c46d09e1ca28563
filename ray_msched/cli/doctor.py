"""`ray-msched doctor`."""

from __future__ import annotations

import warnings

import typer

from ray_msched.cli import common


def doctor(address: common.Address = None) -> None:
    """Show what each node can do and what it lacks, with a target name to paste."""
    from ray_msched.cluster import connect
    from ray_msched.target.driver import INSTALL_BINDINGS

    with warnings.catch_warnings(action="ignore"), connect(address) as workers:  # they are listed below
        nodes, unusable = workers.nodes(), getattr(workers, "unusable", {})
    can_tune = False
    for node in (node for node in nodes if not node.host):
        target = node.target
        is_buildable = any(other.can_build(target) for other in nodes)
        can_tune |= is_buildable
        caches = (
            f"L1 {target.l1_bytes >> 10} KiB, L2 {target.l2_bytes >> 10} KiB, L3 {target.l3_bytes >> 10} KiB"
        )
        print(node.name)
        print(f"  target  {target.name}")
        print(
            f"  has     {target.vector_registers} vector registers of {target.vector_bytes} bytes; {caches}"
        )
        builds = f"{node.slots} at a time, for {target.architecture}, with {node.compiler}"
        print(f"  builds  {node.compiler_problem or builds}")
        print(f"  times   {'yes' if is_buildable else 'nothing, until some node can build for it'}")
        print(f"  nvrtc   {node.nvrtc or f'none; to build for GPUs, {INSTALL_BINDINGS}'}")
        for device in node.devices:
            print(f"  gpu     {device.target.name}")
        for gpu in () if node.devices else node.gpus:
            print(f"  gpu     {gpu}: unused. {node.gpu_problem}")
        if not (node.gpus or node.devices):
            print("  gpu     none")
    for name, why in unusable.items():
        print(f"{name}\n  unusable  {why}")
    if not nodes and not unusable:
        print("No node has a CPU to offer. Add one to the cluster.")
    if not can_tune:
        raise typer.Exit(1)
