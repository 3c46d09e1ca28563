"""C for one store: its loads, its tests on indices, and the write itself."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from math import gcd

from ray_msched.codegen.c.library import Library, stored_as
from ray_msched.codegen.c.names import Names
from ray_msched.codegen.c.operations import Operand, Operations, literal
from ray_msched.codegen.c.shuffles import shuffled
from ray_msched.codegen.facts import Facts
from ray_msched.codegen.statements import Lanes, Store
from ray_msched.codegen.values import (
    Apply,
    Buffer,
    Conditions,
    IndexValue,
    Literal,
    Load,
    Node,
    Test,
    combining_op,
)
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.index import Index
from ray_msched.ir.normal_form import identity

_LONGEST_INLINE = 160


def store_lines(store: Store, library: Library, names: Names, loaded: dict[str, Operand]) -> list[str]:
    """`loaded` has the values that the statements just before this one read from memory."""
    if not store.buffer.is_variable:
        loaded.clear()
    return _StorePrinter(store, library, names, loaded).lines()


class _StorePrinter:
    def __init__(self, store: Store, library: Library, names: Names, loaded: dict[str, Operand]) -> None:
        self.store, self.library, self.names, self.loaded = store, library, names, loaded
        self.lane, self.width, self.limits = store.lanes or Lanes(IterDomain(1), 1)
        self.operations = Operations(library, self.width)
        self.printed: list[str] = []
        self.offsets: list[Operand] = []  # of the write

    def lines(self) -> list[str]:
        uses = Counter(arg for node in self.store.value for arg in node.args)
        hinted = {
            node.args[1] for node in self.store.value if isinstance(node, Apply) and node.op == "prefetch"
        }
        operands: list[Operand] = []
        for position, node in enumerate(self.store.value):
            if position in hinted:
                assert isinstance(node, Load)
                place = self._element(node.buffer, node.index, 0, [operands[arg] for arg in node.args])
                self.printed.append(f"__builtin_prefetch(&{place});")
                operands.append(Operand(place, node.dtype))
                continue
            operand = self._node(node, [operands[arg] for arg in node.args])
            is_worth_a_name = (uses[position] > 1 and operand.constant is None) or len(
                operand.text
            ) > _LONGEST_INLINE
            is_remade = isinstance(node, IndexValue) and operand.is_vector  # by each cast of it
            operands.append(self._named(operand) if is_worth_a_name and not is_remade else operand)
        self._write(operands[-1])
        return self.printed

    def _named(self, operand: Operand) -> Operand:
        if operand.text.isidentifier():
            return operand
        name = self.names.fresh("t")
        self.printed.append(f"const {self.operations.type_of(operand)} {name} = {_bare(operand.text)};")
        return operand._replace(text=name)

    def _node(self, node: Node, args: list[Operand]) -> Operand:
        if isinstance(node, Literal):
            return literal(node.value, node.dtype)
        if isinstance(node, IndexValue):
            if self.lane in node.index.domains:
                return self._lane_numbers(node.index, "int64")
            return Operand(f"((int64_t)({self.names.index(node.index)}))", "int64")
        if isinstance(node, Test):
            return self._test(node.conditions)
        if isinstance(node, Load):
            operand = self._load(node, [self._named(arg) for arg in args])
            if node.buffer.is_variable or not self.store.buffer.is_variable:
                return operand
            # A register tile uses each operand many times; naming it once is quicker to read and to compile.
            if operand.text not in self.loaded:
                self.loaded[operand.text] = self._named(operand)
            return self.loaded[operand.text]
        source, is_narrowed = (
            self.store.value[node.args[0]],
            node.op == "cast" and node.dtype in ("int32", "int16"),
        )
        if is_narrowed and isinstance(source, IndexValue) and self.lane in source.index.domains:
            return self._lane_numbers(source.index, node.dtype)
        if node.op == "at":
            self.offsets = [self._named(args[0])]
            return args[1]
        if node.op == "prefetch":
            return args[0]
        if node.op == "blend":
            return self.operations.apply("where", [self._active_lanes(), *args], node.dtype)
        if node.op == "check":
            value, failed, number = args
            if failed.is_vector:
                failed = self.operations.apply("and", [failed, self._active_lanes()], "bool")
                failed = self.operations.folded("or", failed)
            self.printed.append(f"if ({_bare(failed.text)}) *status = {number.text};")
            return value
        return self.operations.apply(node.op, args, node.dtype)

    def _lane_numbers(self, index: Index, dtype: str) -> Operand:
        scalar, stride = self.library.type(dtype), index.stride(self.lane)
        if stride is None:
            return Operand(
                self._gather(dtype, lambda lane: f"({scalar})({self._index(index, lane)})"), dtype, True
            )
        steps = self._gather(dtype, lambda lane: f"({scalar}){lane * stride}")
        return Operand(f"({steps} + ({scalar})({self._index(index, 0)}))", dtype, True)

    def _test(self, conditions: Conditions) -> Operand:
        if not self._varies(conditions):
            return Operand(f"({self.names.conditions(conditions)})", "bool")
        return Operand(f"({' & '.join(map(self._mask, conditions))})", "bool", True)

    def _mask(self, condition: Index) -> str:
        stride = condition.stride(self.lane)
        if stride is None or max(map(abs, condition.bounds())) >= 2**30:
            return self._gather("int32", lambda lane: f"-({self._index(condition, lane)} >= 0)")
        steps = self._gather("int32", lambda lane: str(-lane * stride))
        return f"({steps} <= (int32_t)({self._index(condition, 0)}))"

    def _load(self, load: Load, offsets: Sequence[Operand]) -> Operand:
        stored, active = stored_as(load.dtype), self.lane.extent
        by_lane = self._varies(load.conditions) or any(offset.is_vector for offset in offsets)
        stride = load.index.stride(self.lane)

        def element(lane: int) -> str:
            tests = (c.substitute({self.lane: Index.of(lane)}) for c in load.conditions)
            conditions = Facts().undecided([*tests, *self._is_active(lane)])
            if conditions is None:
                return "0"
            return self._or_zero(conditions, self._element(load.buffer, load.index, lane, offsets), "0")

        if not by_lane and stride == 0:
            text = f"(({self.library.type(stored)}){element(0)})" if load.conditions else element(0)
            return self.operations.from_memory(text, load.dtype, False)
        if by_lane or stride != 1:
            text = self._shuffled(load, offsets) or self._gather(stored, element)
        elif load.buffer.is_variable:
            text = self.names.buffer(load.buffer)
        else:
            text = self._vector_or_zero(
                load, load.conditions, self._consecutive(load, offsets, load.index, active, self.width)
            )
        return self.operations.from_memory(text, load.dtype, True)

    def _consecutive(
        self, load: Load, offsets: Sequence[Operand], index: Index, count: int, width: int
    ) -> str:
        stored, address = stored_as(load.dtype), f"&{self._element(load.buffer, index, 0, offsets)}"
        if self.limits:
            return f"{self.library.helper('load_up_to', stored, width, count)}({address}, {self._count()})"
        if count < width:
            return f"{self.library.helper('load', stored, width, count)}({address})"
        return f"(*(const {self.library.unaligned_type(stored, width)} *){address})"

    def _shuffled(self, load: Load, offsets: Sequence[Operand]) -> str | None:
        if offsets or load.buffer.is_variable or self.limits:
            return None
        lanes = [{self.lane: Index.of(lane)} for lane in range(self.lane.extent)]
        tests = [Facts().undecided(each.substitute(at) for each in load.conditions) for at in lanes]
        if len(common := set(tests) - {None}) != 1:
            return None
        places = [
            None if test is None else load.index.substitute(at) for at, test in zip(lanes, tests, strict=True)
        ]
        consecutive = functools.partial(self._consecutive, load, ())
        block = gcd(load.buffer.count.constant, *load.buffer.count.terms.values())
        text = shuffled(self.library, stored_as(load.dtype), self.width, places, block, consecutive)
        return text and self._vector_or_zero(load, common.pop() or (), text)

    def _vector_or_zero(self, load: Load, conditions: Conditions, text: str) -> str:
        zero = f"({self.library.type(stored_as(load.dtype), self.width)}){{0}}"
        return self._or_zero(conditions, text, zero)

    def _write(self, value: Operand) -> None:
        store, operations = self.store, self.operations
        stored, stride = stored_as(value.dtype), store.index.stride(self.lane)
        place = self._element(store.buffer, store.index, 0, self.offsets)
        if store.combiner:
            value = self._folded_into(place, value, store.combiner)
        if store.lanes is None or store.combiner:
            self.printed.append(f"{place} = {_bare(operations.to_memory(value))};")
            return
        text = operations.to_memory(operations.widened(value))
        if stride != 1 or any(offset.is_vector for offset in self.offsets):
            vector = self._named(Operand(text, stored, True)).text
            for lane in range(self.lane.extent):
                write = f"{self._element(store.buffer, store.index, lane, self.offsets)} = {vector}[{lane}];"
                tests = self.names.conditions(self._is_active(lane))
                self.printed.append(f"if ({tests}) {write}" if tests else write)
        elif store.buffer.is_variable:
            self.printed.append(f"{place} = {_bare(text)};")
        elif self.limits:
            helper = self.library.helper("store_up_to", stored, self.width, self.lane.extent)
            self.printed.append(f"{helper}(&{place}, {_bare(text)}, {self._count()});")
        elif self.lane.extent < self.width:
            helper = self.library.helper("store", stored, self.width, self.lane.extent)
            self.printed.append(f"{helper}(&{place}, {_bare(text)});")
        else:
            self.printed.append(
                f"*({self.library.unaligned_type(stored, self.width)} *)&{place} = {_bare(text)};"
            )

    def _folded_into(self, place: str, value: Operand, combiner: str) -> Operand:
        op, dtype = combining_op(combiner, value.dtype), value.dtype
        if self.store.lanes:
            value = self.operations.widened(value)
            if self.lane.extent < self.width or self.limits:
                neutral = literal(identity(combiner, dtype).value, dtype)
                value = self.operations.apply("where", [self._active_lanes(), value, neutral], dtype)
            value = self.operations.folded(op, value)
        return self.operations.apply(op, [self.operations.from_memory(place, dtype, False), value], dtype)

    def _element(self, buffer: Buffer, index: Index, lane: int, offsets: Sequence[Operand] = ()) -> str:
        name = self.names.buffer(buffer)
        if buffer.is_variable:
            return name
        parts = [f"{offset.text}[{lane}]" if offset.is_vector else offset.text for offset in offsets]
        return f"{name}[{' + '.join([self._index(index, lane), *parts])}]"

    def _index(self, index: Index, lane: int) -> str:
        return self.names.index(index.substitute({self.lane: Index.of(lane)}))

    def _gather(self, dtype: str, element: Callable[[int], str]) -> str:
        """A vector from one expression per active lane; the other lanes are zero."""
        elements = ", ".join(element(lane) for lane in range(self.lane.extent))
        return f"(({self.library.type(dtype, self.width)}){{{elements}}})"

    def _active_lanes(self) -> Operand:
        masks = [self._mask(limit - 1 - Index({self.lane: 1})) for limit in self.limits]
        masks += [self._gather("int32", lambda _: "-1")] * (self.lane.extent < self.width or not masks)
        return Operand(masks[0] if len(masks) == 1 else f"({' & '.join(masks)})", "bool", True)

    def _is_active(self, lane: int) -> Conditions:
        return tuple(limit - (lane + 1) for limit in self.limits if lane)

    def _count(self) -> str:
        counts = map(self.names.index, self.limits)
        return functools.reduce(lambda a, b: f"{self.library.helper('minimum', 'int64')}({a}, {b})", counts)

    def _or_zero(self, conditions: Conditions, text: str, zero: str) -> str:
        return f"({self.names.conditions(conditions)} ? {text} : {zero})" if conditions else text

    def _varies(self, conditions: Conditions) -> bool:
        return any(self.lane in condition.domains for condition in conditions)


def _bare(text: str) -> str:
    """An operand without its own brackets; one that starts with a bracket is bracketed whole."""
    return text[1:-1] if text.startswith("(") else text
