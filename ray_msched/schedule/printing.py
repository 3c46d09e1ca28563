"""A schedule's state as a loop nest that a person can read, and as a short summary that hashes."""

from __future__ import annotations

from collections.abc import Iterator

from ray_msched.ir.domain import IterDomain
from ray_msched.ir.index import Index
from ray_msched.schedule.state import Box, LoopKind, LoopOrder, Stage, State

_UPDATES = {None: "=", "sum": "+=", "max": "max=", "min": "min="}


def format_loop_nest(state: State) -> str:
    roots = (stage for stage in state.stages if state.attach_map.loop_of(stage) is None)
    return "\n".join(line for stage in roots for line in _stage_lines(state, stage, 0))


def _stage_lines(state: State, stage: Stage, depth: int) -> Iterator[str]:
    if stage.storage is not None:
        order = ", in loop order" if isinstance(stage.storage, LoopOrder) else ""
        order = (
            ", as a ring" if isinstance(stage.storage, Box) and stage.storage.folded is not None else order
        )
        shared = "shared " * state.is_shared(stage)
        yield f"{'  ' * depth}allocate {shared}{stage.name}{list(stage.storage.shape)}{order}"
    for loop in stage.loops:
        if loop is stage.init_loop:
            yield f"{'  ' * depth}initialise {stage.name}"
        kind = state.kind(loop)
        if loop.extent > 1:
            yield f"{'  ' * depth}{'for' if kind is LoopKind.SERIAL else kind} {loop.name} in {loop.extent}:"
            depth += 1
        for guest in sorted(state.attach_map.stages_at(loop), key=state.stages.index):
            yield from _stage_lines(state, guest, depth)
    definition = stage.definition
    point = ", ".join(repr(state.resolve(index)) for index in stage.point[: len(definition.axes)])
    sources = ", ".join(state.writers[t].name if t in state.writers else t.name for t in definition.sources)
    guards = " and ".join(_inequality(state.resolve(guard)) for guard in stage.guards)
    store = f"{stage.name}[{point}] {_UPDATES[definition.combiner]} f({sources})"
    yield "  " * depth + (f"{store} if {guards}" if guards else store)


def _inequality(guard: Index) -> str:
    terms = Index(guard.terms)
    if guard.sizes:
        loops = Index({atom: c for atom, c in guard.terms.items() if Index({atom: 1}).domains})
        return f"{-loops} < {guard - loops + 1}"
    if any(coefficient > 0 for coefficient in guard.terms.values()):
        return f"{terms} >= {-guard.constant}"
    return f"{-terms} < {guard.constant + 1}"


def summarise(state: State) -> list[object]:
    """What shapes the generated code, leaving out loops of one iteration."""
    summary: list[object] = [state.variant] if state.variant else []
    guests, numbers = state.attach_map, {stage: number for number, stage in enumerate(state.created)}

    def add(loop: IterDomain) -> None:
        if loop.extent > 1:
            for part in state.unfused(loop) if loop in state.merges else (loop,):
                if part.extent > 1:
                    summary.append(f"{part.name} {part.extent}")
            summary.append(state.depths.get(loop) or state.kinds.get(loop, "")[:2])

    for stage in state.stages:
        layout = (
            (*stage.storage.shape[-1:], stage.storage.folded)
            if type(stage.storage) is Box
            else stage.storage is None
        )
        summary.extend((numbers[stage], len(stage.definition.nodes), stage.scope[:2], layout))
        for loop in stage.loops:
            if loop is stage.init_loop:
                summary.append(0)
            add(loop)
            if loop in guests:
                summary.extend(numbers[guest] for guest in guests.stages_at(loop))
    return summary
