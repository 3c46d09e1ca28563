"""Where each tensor lives, and how a stage's expression reads those places."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from math import prod

from ray_msched.codegen.values import Buffer, Conditions, IndexValue, Literal, Load, Test, ValueBuilder
from ray_msched.codegen.verify import Around
from ray_msched.ir.affine import as_conditions
from ray_msched.ir.expr import Const, Expr, Op, Read, is_op, post_order
from ray_msched.ir.index import ZERO, Index, flatten, scaled
from ray_msched.ir.sizes import Extent, index_of
from ray_msched.ir.tensor import Previous, Tensor
from ray_msched.schedule.definition import Definition
from ray_msched.schedule.region import bounds_guards
from ray_msched.schedule.state import Box, LoopOrder, Stage, State

Resolve = Callable[[Index], Index]


class Buffers:
    """One buffer per tensor, and the messages for indices that are checked as the kernel runs."""

    def __init__(self, state: State, earlier_errors: Sequence[str] = ()) -> None:
        self.state = state
        self.index_errors = list(earlier_errors)
        self.of: dict[Tensor, Buffer] = {}
        for kind, tensors in (("in", state.dag.inputs), ("out", state.dag.results)):
            self.of.update({t: _argument(kind, t) for t in tensors})
        for stage in state.stages:
            buffer = Buffer("temp", stage.tensor.dtype, prod(stage.storage_shape), stage.scope)
            self.of.setdefault(stage.tensor, buffer)
        self._scans = {stage.tensor.previous: stage.tensor for stage in state.stages if stage.tensor.previous}

    def around(self, root: Stage) -> Around:
        return Around(self._outermost, writable=frozenset([self.of[root.tensor]]), sizes=self.state.dag.sizes)

    @cached_property
    def _outermost(self) -> frozenset[Buffer]:
        """The buffers that exist outside every nest: the inputs, and the result of each stage at the root."""
        state = self.state
        results = [stage.tensor for stage in state.stages if state.attach_map.loop_of(stage) is None]
        return frozenset(self.of[tensor] for tensor in (*state.dag.inputs, *results))

    def written_index(self, stage: Stage, resolve: Resolve) -> Index:
        if isinstance(stage.storage, LoopOrder):
            return flatten([resolve(Index.of(loop)) for loop in stage.storage.writer], stage.storage.shape)
        point = stage.point[: len(stage.definition.axes)]
        return self._box_index(stage.tensor, [resolve(index) for index in point])

    def add_value(self, builder: ValueBuilder, stage: Stage, value: Expr, resolve: Resolve) -> int:
        """Add an expression over the stage's axes."""
        definition = stage.definition
        point = {a: resolve(i) for a, i in zip(definition.all_axes, stage.point, strict=True)}
        nodes, tests = _evaluated_nodes(definition, value)
        always = _always_evaluated(nodes)
        done: dict[Expr, int] = {}
        failures: list[tuple[Read, int, int]] = []
        for node in nodes:
            if isinstance(node, Const):
                done[node] = builder.add(Literal(node.value, node.dtype))
            elif isinstance(node, Read):
                indices = [i and i.substitute(point) for i in definition.access(node).indices]
                checked = {
                    dim: checked_index(builder, done[node.args[dim]], node.tensor.shape[dim])
                    for dim, index in enumerate(indices)
                    if index is None
                }
                failures += [(node, dim, failed) for dim, (_, failed) in checked.items()]
                safe = {dim: index for dim, (index, _) in checked.items()}
                done[node] = self._load(builder, node.tensor, indices, safe, node in always, resolve)
            elif node.dtype == "int64" and node in definition.affine:
                done[node] = builder.add(IndexValue(definition.affine[node].substitute(point)))
            elif is_op(node, "needed"):
                done[node] = done[node.args[1]]
            elif node in tests:
                done[node] = builder.add(Test(tuple(each.substitute(point) for each in tests[node])))
            else:
                assert isinstance(node, Op)
                done[node] = builder.apply(
                    "eq" if node.op == "picks" else node.op,
                    *(done[arg] for arg in node.args),
                    dtype=node.dtype,
                )
        result = done[value]
        picked = _picked_when(builder, nodes, done) if failures else {}
        for read, dim, failed in failures:
            tensor = read.tensor
            self.index_errors.append(
                f"{stage.name} read dimension {dim} of {tensor.name} at an index outside "
                f"0..{tensor.shape[dim] - 1}. Pass indices in that range, or guard the read with ms.where."
            )
            number = builder.add(Literal(len(self.index_errors), "int32"))
            failed = builder.apply("and", failed, picked[read])
            result = builder.apply("check", result, failed, number, dtype=value.dtype)
        return result

    def _load(
        self,
        builder: ValueBuilder,
        tensor: Tensor,
        indices: list[Index | None],
        from_data: dict[int, int],
        in_range: bool,
        resolve: Resolve,
    ) -> int:
        tensor = self._scans[tensor] if isinstance(tensor, Previous) else tensor
        if 0 in tensor.capacity:
            return builder.add(Literal(0, tensor.dtype))
        writer = self.state.writers.get(tensor)
        if writer and isinstance(writer.storage, LoopOrder):
            cells = [resolve(Index.of(loop)) for loop in writer.storage.reader]
            return builder.add(Load(self.of[tensor], flatten(cells, writer.storage.shape)))
        affine = tuple(index or ZERO for index in indices)
        shape = tensor.shape if self.of[tensor].length or not writer else writer.storage_shape
        offsets = tuple(
            builder.apply("mul", index, _number(builder, _elements(shape[dim + 1 :]), "int64"))
            for dim, index in from_data.items()
        )
        # The DAG proved each read in range where it is picked; under a `where` it runs elsewhere too.
        conditions = () if in_range else bounds_guards(affine, tensor.shape)
        return builder.add(Load(self.of[tensor], self._box_index(tensor, affine), conditions, offsets))

    def _box_index(self, tensor: Tensor, indices: Sequence[Index]) -> Index:
        writer = self.state.writers.get(tensor)
        if self.of[tensor].length:  # a temporary is laid out at its capacity, and an argument as it is
            return _offset(indices, tensor.shape)
        if writer is None or not isinstance(writer.storage, Box):
            return flatten(indices, tensor.capacity)
        offsets, shape, folded, _ = writer.storage
        places = [index - self.state.resolve(offset) for index, offset in zip(indices, offsets, strict=True)]
        if folded is not None:
            places[folded] = indices[folded] % shape[folded]
        return flatten(places, shape)


def _argument(kind: str, tensor: Tensor) -> Buffer:
    length = _elements(tensor.shape)
    return Buffer(kind, tensor.dtype, prod(tensor.capacity), length=length if length.terms else None)


def _offset(indices: Sequence[Index], shape: Sequence[Extent]) -> Index:
    offset = ZERO
    for index, extent in zip(indices, shape, strict=True):
        offset = Index.combine([(scaled(offset, index_of(extent)), 1), (index, 1)])
    return offset


def _elements(shape: Sequence[Extent]) -> Index:
    return reduce(scaled, map(index_of, shape), Index.of(1))


def _number(builder: ValueBuilder, index: Index, dtype: str) -> int:
    if not index.terms:
        return builder.add(Literal(index.constant, dtype))
    value = builder.add(IndexValue(index))
    return value if dtype == "int64" else builder.apply("cast", value, dtype=dtype)


def _evaluated_nodes(definition: Definition, value: Expr) -> tuple[list[Expr], dict[Expr, Conditions]]:
    """The nodes that need a value, children first, and those among them that only test indices."""
    nodes, affine = post_order(value), definition.affine
    from_data: set[Expr] = set()
    for node in nodes:
        if isinstance(node, Read) or not from_data.isdisjoint(node.args):
            from_data.add(node)
    needed, tests = {value}, {}
    for node in reversed(nodes):
        if node not in needed or (node.dtype == "int64" and node in affine):
            continue
        may_test = node.dtype == "bool" and node not in from_data
        if may_test and (conditions := as_conditions(node, affine.get)) is not None:
            tests[node] = conditions
        else:
            needed.update(arg for arg in node.args if not (isinstance(node, Read) and arg in affine))
    return [node for node in nodes if node in needed], tests


def checked_index(builder: ValueBuilder, index: int, extent: Extent) -> tuple[int, int]:
    """An index that is safe to use, and whether the one asked for was out of range."""
    unsigned = builder.apply("cast", index, dtype="uint64")
    failed = builder.apply("ge", unsigned, _number(builder, index_of(extent), "uint64"), dtype="bool")
    return builder.apply("where", failed, builder.add(Literal(0, "int64")), index), failed


def _is_where(node: Expr) -> bool:
    return isinstance(node, Op) and node.op == "where"


def _always_evaluated(nodes: list[Expr]) -> set[Expr]:
    found = {nodes[-1]}
    for node in reversed(nodes):
        if node in found:
            found.update(node.args[:1] if _is_where(node) else node.args)
    return found


def _picked_when(builder: ValueBuilder, nodes: list[Expr], done: dict[Expr, int]) -> dict[Expr, int]:
    """For each node, a value that says whether the `where`s above it pick it."""
    picked = {nodes[-1]: builder.add(Literal(True, "bool"))}
    for node in reversed(nodes):
        paths = [picked[node]] * len(node.args)
        if _is_where(node) and node.args[0] in done:
            test = done[node.args[0]]
            paths[1:] = [builder.apply("and", paths[0], arm) for arm in (test, builder.apply("not", test))]
        for arg, path in zip(node.args, paths, strict=True):
            picked[arg] = builder.apply("or", picked[arg], path) if arg in picked else path
    return picked
