"""What a stage computes, apart from how its loops run.

Definitions are immutable and remember what was derived from them, so replaying a trace that inlines
or caches builds no expression a second time.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, TypeVar

from ray_msched.ir import dtypes
from ray_msched.ir.affine import affine_forms, as_conditions, from_index
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.expr import Axis, Const, Expr, Op, Read, Reduce, SizeValue, is_op, post_order
from ray_msched.ir.index import Index
from ray_msched.ir.normal_form import identity
from ray_msched.ir.sizes import index_of
from ray_msched.ir.tensor import Previous, Tensor

T = TypeVar("T")
# Given a node and its rewritten children: the node to stand in its place, or None.
Replacement = Callable[[Expr, tuple[Expr, ...]], Expr | None]


class Access(NamedTuple):
    """A read. An index is None where it is not affine, as when it comes from data."""

    tensor: Tensor
    indices: tuple[Index | None, ...]

    @property
    def affine_indices(self) -> tuple[Index, ...] | None:
        indices = tuple(index for index in self.indices if index is not None)
        return indices if len(indices) == len(self.indices) else None


class Definition:
    """`tensor[axes] = value`, combined over `reduce_axes` if there is a combiner."""

    def __init__(
        self,
        tensor: Tensor,
        axes: tuple[IterDomain, ...],
        value: Expr,
        combiner: str | None = None,
        reduce_axes: tuple[IterDomain, ...] = (),
    ) -> None:
        self.tensor = tensor
        self.axes = axes
        self.value = value
        self.combiner = combiner
        self.reduce_axes = reduce_axes
        self.all_axes = axes + reduce_axes
        self.axis_indices = tuple(Index.of(axis) for axis in self.all_axes)
        self.nodes = post_order(value)
        self.affine = affine_forms(self.nodes)
        self.reads = tuple(dict.fromkeys(self.access(node) for node in self.nodes if isinstance(node, Read)))
        self.sources = tuple(dict.fromkeys(access.tensor for access in self.reads))
        self._remembered: dict[Hashable, Any] = {}

    @staticmethod
    def of(tensor: Tensor) -> Definition:
        axes = tuple(axis.domain for axis in tensor.axes)
        body = tensor.body
        assert body is not None
        if isinstance(body, Reduce):
            return Definition(tensor, axes, body.source, body.op, tuple(axis.domain for axis in body.axes))
        return Definition(tensor, axes, body)

    def remember(self, key: Hashable, compute: Callable[[Definition], T]) -> T:
        """`compute(self)`, worked out once for each key."""
        if key not in self._remembered:
            self._remembered[key] = compute(self)
        return self._remembered[key]

    def access(self, read: Read) -> Access:
        return Access(read.tensor, tuple(map(self.affine.get, read.args)))

    def reads_of(self, tensor: Tensor) -> list[Access]:
        return [access for access in self.reads if access.tensor is tensor]

    @property
    def size(self) -> int:
        """Its nodes, apart from those of affine indices, which cost nothing."""
        return len(self.nodes) - len(self.affine)

    @cached_property
    def size_guards(self) -> tuple[Index, ...]:
        """That each axis whose length varies is below it."""
        return tuple(index_of(axis.length) - 1 - Index.of(axis) for axis in self.all_axes if axis.varies)

    @cached_property
    def has_sizes(self) -> bool:
        return bool(self.size_guards) or any(isinstance(node, SizeValue) for node in self.nodes)

    @property
    def holds_partials(self) -> bool:
        """Whether a schedule made its shape, by rfactor."""
        return any(axis.rfactor_product for axis in self.axes)

    @cached_property
    def guarded_term(self) -> tuple[tuple[Index, ...], Expr]:
        """The value as `(conditions, term)`: a reduction may skip its step unless every index is >= 0."""
        conditions: tuple[Index, ...] = ()
        term = self.value.args[1] if is_op(self.value, "needed") else self.value
        while self.combiner and isinstance(term, Op) and term.op == "where":
            test, picked, otherwise = term.args
            found = as_conditions(test, self.affine.get)
            neutral = identity(self.combiner, term.dtype).value
            if found is None or not isinstance(otherwise, Const) or otherwise.value != neutral:
                break
            conditions, term = conditions + found, picked
        return conditions, term

    @cached_property
    def needed_where(self) -> tuple[Index, ...]:
        """Unless every index is >= 0, nobody uses the element."""
        return (
            (as_conditions(self.value.args[0], self.affine.get) or ()) if is_op(self.value, "needed") else ()
        )

    @cached_property
    def scattered_axis(self) -> IterDomain | None:
        """The axis along which data picks each term's place. It has no loop."""
        if self.combiner and is_op(self.value, "where") and is_op(test := self.value.args[0], "picks"):
            return test.args[1].domain if isinstance(test.args[1], Axis) else None
        return None

    @cached_property
    def is_sequential(self) -> bool:
        """It is a scatter, a scan or a part of a scan's step, and so must keep its buffer and its order."""
        return bool(self.scattered_axis or self.tensor.previous) or any(
            isinstance(each, Previous) for each in self.sources
        )

    @cached_property
    def coupled_axes(self) -> set[IterDomain]:
        """A scan's axes along which an element reads others than its own last value."""
        own = zip(*(read.indices for read in self.reads if read.tensor is self.tensor.previous), strict=True)
        return {
            axis
            for axis, column in zip(self.axes, own, strict=False)
            if not axis.is_ordered and set(column) != {Index.of(axis)}
        }

    @cached_property
    def index_sources(self) -> set[Tensor]:
        """The tensors that it reads inside an index."""
        inside: set[Expr] = set()
        for node in reversed(self.nodes):
            if isinstance(node, Read) or node in inside:
                inside.update(node.args)
        return {node.tensor for node in inside if isinstance(node, Read)}

    @cached_property
    def operations(self) -> tuple[Op, ...]:
        """The arithmetic on data, leaving out that on indices."""
        on_data: set[Expr] = set()
        for node in self.nodes:
            if isinstance(node, Read) or dtypes.is_float(node.dtype) or not on_data.isdisjoint(node.args):
                on_data.add(node)
        return tuple(
            node for node in self.nodes if isinstance(node, Op) and node in on_data and node.op != "needed"
        )

    @cached_property
    def widest_item(self) -> int:
        """Bytes in the widest type that it works in, which sets how many lanes a vector has."""
        used = {self.tensor.dtype, *(op.dtype for op in self.operations), *(t.dtype for t in self.sources)}
        if self.index_sources or self.scattered_axis:  # an index from data is mostly one for all the lanes
            inside, values = {self.value}, set()
            for node in reversed(self.nodes):
                if node in inside:
                    values.add(node.dtype if node not in self.affine else "int8")
                    inside.update(() if isinstance(node, Read) or is_op(node, "picks") else node.args)
            used = values
        return max(4 if dtype in ("float16", "bfloat16") else dtypes.itemsize(dtype) for dtype in used)

    def elementwise_positions(self, source: Tensor) -> tuple[int | None, ...] | None:
        """For each axis, the dimension of `source` that it runs along (None for a unit axis).

        The result is None unless elements pair off one to one. A shifted read does not qualify,
        since a tile would need its neighbour.
        """

        def derive(_: Definition) -> tuple[int | None, ...] | None:
            reads = self.reads_of(source)
            if self.combiner or len(reads) != 1 or None in reads[0].indices:
                return None
            along = {index: dim for dim, index in enumerate(reads[0].indices) if source.capacity[dim] > 1}
            positions = tuple(along.get(Index.of(axis)) if axis.extent > 1 else None for axis in self.axes)
            shape = tuple(1 if dim is None else source.shape[dim] for dim in positions)
            is_whole = shape == self.tensor.shape and prod(self.tensor.capacity) == prod(source.capacity)
            return positions if is_whole else None

        return self.remember(("positions", source), derive)

    def value_at(self, point: Mapping[IterDomain, Index], axes: tuple[IterDomain, ...]) -> Expr:
        """The value with its axes replaced by indices over other `axes`."""
        variables = {axis: Axis(axis) for axis in axes}

        def replace(node: Expr, _: tuple[Expr, ...]) -> Expr | None:
            if isinstance(node, Axis):
                return from_index(point[node.domain], variables)
            if isinstance(node, Read) and (indices := self.access(node).affine_indices) is not None:
                # Folding the indices here keeps a chain of reshapes from nesting.
                moved = (from_index(index.substitute(point), variables) for index in indices)
                return Read(node.tensor, tuple(moved))
            return None

        return self._rewritten(replace)

    def inlining(self, producer: Definition) -> Definition:
        """This definition with each read of `producer`, all of them affine, replaced by its value."""

        def derive(_: Definition) -> Definition:
            values = {
                access: producer.value_at(
                    dict(zip(producer.axes, access.affine_indices or (), strict=True)), self.all_axes
                )
                for access in self.reads_of(producer.tensor)
            }
            return self.replacing(
                lambda node, _: values.get(self.access(node)) if isinstance(node, Read) else None
            )

        return self.remember(("inline", producer), derive)

    def working_type(self, source: Tensor) -> str:
        """The wider type that every read of `source` is cast to at once, if there is one; else its own."""
        uses = {
            node.dtype if is_op(node, "cast") else None
            for node in self.nodes
            for arg in node.args
            if isinstance(arg, Read) and arg.tensor is source
        }
        is_stored_uncast = isinstance(self.value, Read) and self.value.tensor is source
        dtype = uses.pop() if len(uses) == 1 and not is_stored_uncast else None
        return dtype if dtype and dtypes.itemsize(dtype) > dtypes.itemsize(source.dtype) else source.dtype

    def reading_copy(self, source: Tensor, widens: bool) -> tuple[Definition, Definition]:
        """A copy of `source`, in its working type if that `widens`, and this definition reading the copy."""

        def derive(_: Definition) -> tuple[Definition, Definition]:
            dtype = self.working_type(source) if widens else source.dtype
            cache = Tensor(f"{source.name}_read", source.shape, dtype)

            def replace(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
                if isinstance(node, Read) and node.tensor is source:
                    return Read(cache, args)
                return args[0] if is_op(node, "cast") and args[0].dtype == node.dtype else None

            return _copy(source, cache), self.replacing(replace)

        return self.remember(("cache_read", source, widens), derive)

    def writing_copy(self) -> tuple[Definition, Definition]:
        """This definition writing a new buffer, and the copy from there into its tensor."""

        def derive(_: Definition) -> tuple[Definition, Definition]:
            cache = Tensor(f"{self.tensor.name}_local", self.tensor.shape, self.tensor.dtype)
            compute = Definition(cache, self.axes, self.value, self.combiner, self.reduce_axes)
            return compute, _copy(cache, self.tensor)

        return self.remember("cache_write", derive)

    def replacing(self, replace: Replacement) -> Definition:
        return Definition(self.tensor, self.axes, self._rewritten(replace), self.combiner, self.reduce_axes)

    def _rewritten(self, replace: Replacement) -> Expr:
        done: dict[Expr, Expr] = {}
        for node in self.nodes:
            args = tuple(done[arg] for arg in node.args)
            result = replace(node, args)
            done[node] = node.with_args(args) if result is None else result
        return done[self.value]


def _copy(source: Tensor, destination: Tensor) -> Definition:
    axes = tuple(IterDomain(extent, f"d{position}_") for position, extent in enumerate(source.shape))
    value = Read(source, tuple(Axis(axis) for axis in axes))
    is_widened = destination.dtype != source.dtype
    return Definition(destination, axes, Op("cast", (value,), destination.dtype) if is_widened else value)
