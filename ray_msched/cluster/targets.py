"""From the targets that a user names to those that the nodes offer."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

from ray_msched.errors import Error
from ray_msched.search.workers.nodes import Node, timing_nodes
from ray_msched.search.workers.pool import Workers, ask_for_node
from ray_msched.target import Target, resolve_target
from ray_msched.target.probe_gpu import usable_gpus
from ray_msched.target.resolve import check_target
from ray_msched.target.spec import parse_spec


def choose_targets(
    workers: Workers, spec: str | Target | None, threads: int | None = None, wait_for_nodes: float = 0.0
) -> list[Target]:
    """One target; or, for `cpu:*` and `cuda:*`, one of each kind present."""
    deadline = time.monotonic() + wait_for_nodes
    while True:
        try:
            return _offered(workers, spec, threads)
        except _NotOffered as refusal:
            if time.monotonic() >= deadline:
                raise Error(str(refusal)) from None
        ask_for_node(workers, parse_spec(str(spec or "cpu")).kind)
        time.sleep(0.1)


class _NotOffered(Exception):
    """A node that joins later could put this right."""


def _offered(workers: Workers, spec: str | Target | None, threads: int | None) -> list[Target]:
    check_target(spec, threads)
    nodes, is_wildcard = workers.nodes(), isinstance(spec, str) and "*" in spec
    wanted: str | Target
    if isinstance(spec, str) and spec.strip().lower() != "cpu":
        wanted, found = spec, _matching(nodes, spec, threads)
    else:
        wanted = resolve_target(spec, threads)
        found = [wanted] if timing_nodes(nodes, wanted) else []
    kind = parse_spec(str(wanted)).kind
    if not found:
        on_offer = sorted({node.target.name for node in nodes})
        unusable = [f"{name} is unusable: {why}" for name, why in getattr(workers, "unusable", {}).items()]
        if kind == "cuda" and not any(node.host for node in nodes):
            unusable += dict.fromkeys(f"{node.name}: {node.gpu_problem}" for node in nodes)
        raise _NotOffered(
            f"No node offers the target {wanted}. On offer:\n  "
            + "\n  ".join([*(on_offer or ["nothing"]), *unusable])
            + f"\nFix: name one of those or {kind}:*, or add such a node; "
            + "wait_for_nodes gives it time to join."
        )
    if len(found) > 1 and not is_wildcard:
        choices = "\n  ".join(target.name for target in found)
        raise Error(
            f"The target {spec} could mean any of:\n  {choices}\nFix: name one, or use {kind}:* for all."
        )
    for target in found:
        if not any(node.can_build(target) for node in nodes):
            raise _NotOffered(timing_nodes(nodes, target)[0].compiler_problem)
    return found


def _matching(nodes: Sequence[Node], spec: str, threads: int | None) -> list[Target]:
    """Nodes that are what `spec` states or, if there are none, that can be held down to it."""
    stated = parse_spec(spec)
    if stated.kind == "cuda":
        offered = list({node.target.key: node.target for node in nodes if node.target.matches(spec)}.values())
        # Plain `cuda` is this machine's first GPU or, for a driver that has none, the cluster's.
        own = [gpu.target for gpu in usable_gpus()[:1] if gpu.target in offered and ":" not in spec]
        return own or offered
    threads = threads or stated.threads
    exact: list[Target] = []
    lowered: list[Target] = []
    for node in (node for node in nodes if not node.host):
        target = replace(
            node.target, isa=stated.isa or node.target.isa, threads=threads or node.target.threads
        )
        if node.can_time(target) and stated.model in (None, target.model):
            (exact if target == node.target or "*" in spec else lowered).append(target)
    return list({target.key: target for target in exact or lowered}.values())
