"""The built-in mutators differ only in which decisions they claim."""

from __future__ import annotations

from ray_msched.schedule import Trace
from ray_msched.space import notes
from ray_msched.space.protocols import UsesContext


class _MutateDecision(UsesContext):
    weight = 1.0
    topics: tuple[str, ...] = ()

    def __init__(self, weight: float | None = None) -> None:
        if weight is not None:
            self.weight = weight

    def _claims(self, topic: str) -> bool:
        return topic in self.topics

    def apply(self, trace: Trace) -> Trace | None:
        rng = self.context.rng
        trace = trace.remove_postproc()
        positions = [position for position, topic in trace.decision_topics().items() if self._claims(topic)]
        while positions:
            position = positions.pop(rng.randrange(len(positions)))
            if options := self.context.nearby(trace, position):
                return trace.with_decision(position, rng.choice(options), remove_postproc=False)
        return None


class MutateTileSize(_MutateDecision):
    """Resizes a tile, moves a divisor between two factors, or picks another register tile."""

    weight = 5.0

    def _claims(self, topic: str) -> bool:
        return topic not in ("order", "compute_location", notes.UNROLL, notes.PARALLEL, notes.THREADS)


class MutateLoopOrder(_MutateDecision):
    """Moves one loop of a sampled order."""

    weight = 1.0
    topics = ("order",)


class MutateComputeLocation(_MutateDecision):
    """Moves a stage to another legal place."""

    weight = 1.5
    topics = ("compute_location",)


class MutateUnroll(_MutateDecision):
    """Picks another limit on unrolling."""

    weight = 0.5
    topics = (notes.UNROLL,)


class MutateParallel(_MutateDecision):
    """Changes how many outer loops the threads share, or whether there are threads at all."""

    weight = 0.25
    topics = (notes.PARALLEL,)


class MutateThreadBinding(_MutateDecision):
    """Gives a GPU's block another number of threads, or another shape."""

    weight = 2.5
    topics = (notes.THREADS,)
