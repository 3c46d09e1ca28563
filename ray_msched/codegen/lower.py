"""Lowering: from a schedule to the nests that an emitter prints."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

from ray_msched.codegen.buffers import Buffers
from ray_msched.codegen.nest import NestBuilder
from ray_msched.codegen.passes.bounds import tighten_bounds
from ray_msched.codegen.passes.carries import keep_carries
from ray_msched.codegen.passes.edges import peel_edges
from ray_msched.codegen.passes.expand import expand_tiles
from ray_msched.codegen.passes.interiors import specialise_interiors
from ray_msched.codegen.passes.masks import split_masked_loops
from ray_msched.codegen.passes.prefetch import prefetch_rows
from ray_msched.codegen.passes.registers import promote_registers
from ray_msched.codegen.passes.streams import prefetch_streams
from ray_msched.codegen.passes.tails import specialise_sized_tails, specialise_tails
from ray_msched.codegen.passes.unread import drop_unread
from ray_msched.codegen.passes.widen import widen_early
from ray_msched.codegen.statements import Allocate, Block, For, buffers_in, operations_in, stores_in, walk
from ray_msched.codegen.values import Apply, Buffer
from ray_msched.codegen.verify import run_passes
from ray_msched.ir.domain import SizeDomain
from ray_msched.ir.index import Index, scaled
from ray_msched.schedule import Schedule
from ray_msched.schedule.state import PREFETCH, LoopKind
from ray_msched.target import Target

PASSES = (
    peel_edges,
    split_masked_loops,
    specialise_tails,
    specialise_sized_tails,
    specialise_interiors,  # for the tests that tails did not settle
    expand_tiles,  # in each version the guards now fold, element by element
    promote_registers,  # needs the constant indices that expanding leaves
    keep_carries,
    widen_early,
    prefetch_rows,
    drop_unread,  # variable by variable, now that they are apart
    tighten_bounds,  # last, since the other passes learn from tests but not from bounds
)


@dataclass(frozen=True)
class Nest:
    """A stage at the root and all that runs under it. Nests run one after another."""

    body: Block
    result: Buffer
    is_constant: bool

    @cached_property
    def checks_indices(self) -> bool:
        nodes = (node for store in stores_in(self.body) for node in store.value)
        return any(isinstance(node, Apply) and node.op == "check" for node in nodes)

    @cached_property
    def _parallel_loop(self) -> For | None:
        loops = (each for each in walk(self.body) if isinstance(each, For))
        return next((each for each in loops if each.kind is LoopKind.PARALLEL), None)

    @property
    def parallel_extent(self) -> int | None:
        return self._parallel_loop.loop.extent if self._parallel_loop else None

    @property
    def jobs(self) -> Index:
        """How many iterations threads share. A serial nest is one."""
        if self._parallel_loop and self._parallel_loop.digits:
            return reduce(scaled, (digit.used for digit in self._parallel_loop.digits))
        return Index.of(self.parallel_extent or 1)

    @property
    def operations(self) -> int:
        return operations_in(self.body)

    @cached_property
    def shared_buffers(self) -> list[Buffer]:
        """The buffers that it uses and does not allocate itself."""
        private = set(self.private_buffers)
        return [buffer for buffer in buffers_in(self.body) if buffer not in private]

    @cached_property
    def private_buffers(self) -> list[Buffer]:
        allocations = (each for each in walk(self.body) if isinstance(each, Allocate))
        return list(dict.fromkeys(buffer for each in allocations for buffer in each.buffers))


@dataclass(frozen=True)
class Lowered:
    arguments: tuple[Buffer, ...]
    nests: tuple[Nest, ...]
    index_errors: tuple[str, ...]
    sizes: tuple[SizeDomain, ...] = ()

    @property
    def is_parallel(self) -> bool:
        return any(nest.parallel_extent for nest in self.nests)


def lower(sch: Schedule, target: Target, earlier_errors: Sequence[str] = ()) -> Lowered:
    """Its index errors are numbered after the earlier ones."""
    state = sch.state
    buffers = Buffers(state, earlier_errors)
    constants = state.constant_stages()
    is_streamed = any(stage.annotations.get(PREFETCH) for stage in state.stages)
    roots = (stage.tensor for stage in constants if state.attach_map.loop_of(stage) is None)
    nests, stored = [], {buffers.of[tensor] for tensor in (*state.dag.inputs, *roots)}
    for stage in state.stages:
        if state.attach_map.loop_of(stage) is None:
            body = run_passes(
                NestBuilder(buffers, stage, target).build(), PASSES, target, buffers.around(stage)
            )
            body = prefetch_streams(body, target, stored) if is_streamed else body
            nests.append(Nest(body, buffers.of[stage.tensor], stage in constants))
    arguments = tuple(buffers.of[tensor] for tensor in (*state.dag.inputs, *state.dag.results))
    return Lowered(arguments, tuple(nests), tuple(buffers.index_errors), state.dag.sizes)
