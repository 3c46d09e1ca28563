"""What each part of a space does when it is sampled, for the author of a part that has no effect."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ray_msched.errors import Error
from ray_msched.space.context import TuneContext


@dataclass(frozen=True)
class PartReport:
    """Counts of calls. A rule is called once for each stage of each fork."""

    kind: str
    name: str
    applied: int
    no_effect: int
    duplicate: int
    rejected: int
    raised: int
    error: str | None


def survey(context: TuneContext, samples: int = 200) -> list[PartReport]:
    """Generate the spaces, sample them, and pass each sample to every mutator."""
    context = context.fork(context.rng.getrandbits(32))
    tally, generator = context.tally, type(context.space).__name__
    try:
        spaces = context.generate()
    except Error as error:
        if not context.errors:
            raise
        context.note_failure(generator, error)
        spaces = []
    seen: set[int] = set()
    for _ in range(samples if spaces else 0):
        sch = context.sample(spaces)
        if sch is None:
            tally[generator, "rejected"] += 1
            continue
        fingerprint = sch.fingerprint()
        tally[generator, "duplicate" if fingerprint in seen else "applied"] += 1
        seen.add(fingerprint)
        for mutator in context.mutators:
            mutated = context.mutate_with(mutator, sch.trace)
            if mutated and mutated[0].fingerprint() == fingerprint:
                tally[mutated[1], "applied"] -= 1
                tally[mutated[1], "duplicate"] += 1
    kinds: dict[str, Sequence[object]] = {
        "space": [context.space],
        "rule": context.rules,
        "mutator": context.mutators,
        "postproc": context.postprocs,
    }
    names = {type(part).__name__: kind for kind, parts in kinds.items() for part in parts}
    if "replay" in context.errors:
        names["replay"] = "trace"
    outcomes = ("applied", "no_effect", "duplicate", "rejected", "raised")
    return [
        PartReport(
            kind,
            name,
            **{outcome: tally[name, outcome] for outcome in outcomes},
            error=context.errors.get(name),
        )
        for name, kind in names.items()
    ]
