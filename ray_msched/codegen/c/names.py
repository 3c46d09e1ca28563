"""Canonical C names for buffers and loops, and indices written with them. Labels never appear."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ray_msched.codegen.values import Buffer, Conditions
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.index import Atom, Division, Index, Piecewise, Scaled


class LoopScope:
    """A loop being printed. Atoms that depend on nothing further in are computed at its top."""

    def __init__(self) -> None:
        self.names: dict[Atom, str] = {}
        self.declarations: list[str] = []


class Names:
    def __init__(
        self, arguments: tuple[Buffer, ...], index_type: str = "int64_t", sizes: Sequence[str] = ()
    ) -> None:
        self.sizes = {name: f"n{number}" for number, name in enumerate(sizes)}
        """The variable for each size, by its label."""
        self._index_type = index_type
        self._counts: Counter[str] = Counter()
        self._buffers: dict[Buffer, str] = {}
        self._scopes: list[LoopScope] = []
        for buffer in arguments:
            self.buffer(buffer)

    def fresh(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def buffer(self, buffer: Buffer) -> str:
        if buffer not in self._buffers:
            self._buffers[buffer] = self.fresh(buffer.kind)
        return self._buffers[buffer]

    def enter(self, loop: IterDomain) -> str:
        name = f"{'k' if loop.is_reduction else 'i'}{len(self._scopes)}"
        self._scopes.append(LoopScope())
        self._scopes[-1].names[loop] = name
        return name

    def leave(self) -> list[str]:
        return self._scopes.pop().declarations

    def index(self, index: Index) -> str:
        terms = sorted((*self._atom(atom), coefficient) for atom, coefficient in index.terms.items())
        parts = [{1: name, -1: f"-{name}"}.get(c, f"{c} * {name}") for _, name, c in terms]
        if index.constant or not parts:
            parts.append(str(index.constant))
        return " + ".join(parts).replace("+ -", "- ")

    def operand(self, index: Index) -> str:
        text = self.index(index)
        return text if text.isalnum() else f"({text})"

    def conditions(self, conditions: Conditions) -> str:
        return " && ".join(map(self._condition, conditions))

    def _condition(self, condition: Index) -> str:
        terms = Index(condition.terms)
        if any(coefficient > 0 for coefficient in terms.terms.values()):
            return f"{self.index(terms)} >= {-condition.constant}"
        return f"{self.index(-terms)} < {condition.constant + 1}"

    def _atom(self, atom: Atom) -> tuple[int, str]:
        """The depth at which an atom is defined, and its name."""
        for depth, scope in enumerate(self._scopes):
            if atom in scope.names:
                return depth, scope.names[atom]
        if isinstance(atom, IterDomain):
            return -1, self.sizes[atom.name]
        if isinstance(atom, Scaled):
            return -1, f"{self.operand(atom.operand)} * {self.operand(atom.factor)}"
        text = self._division(atom) if isinstance(atom, Division) else self._pieces(atom)
        if not atom.operand.domains:
            return -1, f"({text})"
        depth = max(self._atom(loop)[0] for loop in atom.operand.domains)
        scope = self._scopes[depth]
        name = scope.names[atom] = f"d{depth}_{len(scope.names) - 1}"
        scope.declarations.append(f"const {self._index_type} {name} = {text};")
        return depth, name

    def _division(self, atom: Division) -> str:
        # C's division truncates, so the dividend is first lifted above zero.
        lift = max(0, -(atom.dividend.bounds()[0] // atom.divisor))
        dividend = self.index(atom.dividend + lift * atom.divisor)
        dividend = dividend if dividend.isidentifier() else f"({dividend})"
        text = f"{dividend} {'%' if atom.remainder else '/'} {atom.divisor}"
        return f"{text} - {lift}" if lift and not atom.remainder else text

    def _pieces(self, atom: Piecewise) -> str:
        operand = self.index(atom.operand)
        values = [self.index(atom.operand * slope + offset) for _, slope, offset in atom.pieces]
        tests = (
            f"{operand} < {piece.start} ? {value} : "
            for piece, value in zip(atom.pieces[1:], values, strict=False)
        )
        return "".join(tests) + values[-1]
