"""How a GPU's kernel comes by the operands of a stage: through shared memory, or computed in place."""

from __future__ import annotations

from contextlib import suppress

from ray_msched.errors import IllegalStep
from ray_msched.schedule import LoopRef, Schedule, StageRef
from ray_msched.space import notes
from ray_msched.space.costs import is_costly
from ray_msched.space.patterns import Pattern


def inline_producers(sch: Schedule, stage: StageRef, costly_too: bool = False) -> None:
    """A kernel of its own for padding, or the like, would cost a launch and a trip through memory."""
    state, own = sch.state, sch.get(stage)
    constants = state.constant_stages()
    for producer in state.producers(own):
        is_cheap = costly_too or not any(map(is_costly, producer.definition.operations))
        is_free = not (producer.is_transformed or producer.is_reduction or producer in constants)
        if is_cheap and is_free and state.consumers(producer) == [own]:
            with suppress(IllegalStep):
                sch.compute_inline(sch.get_stage(producer))


def share_operands(sch: Schedule, stage: StageRef, loop: LoopRef) -> list[StageRef]:
    """Under `loop`, a copy in shared memory of each operand that moves with the reduction."""
    with suppress(IllegalStep):
        sch.cache_padding(stage)
    own = sch.get(stage)
    pattern, definition, copies = Pattern(sch.state, own), own.definition, []
    steps = [each for each in own.loops if each.is_reduction]
    for tensor in dict.fromkeys(read.tensor for read in pattern.reads if any(map(read.moves_with, steps))):
        writer = sch.state.writers.get(tensor)
        is_affine = all(access.affine_indices is not None for access in definition.reads_of(tensor))
        if is_affine and 0 not in tensor.capacity and (writer is None or writer.storage is None):
            copies.append(sch.cache_read(stage, tensor, "shared"))
            inline_producers(sch, copies[-1])
            sch.compute_at(copies[-1], loop)
            sch.annotate(copies[-1], 1, key=notes.FETCH)
    return copies
