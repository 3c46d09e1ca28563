"""What the enclosing tests say about indices."""

from __future__ import annotations

from collections.abc import Iterable
from math import gcd

from ray_msched.codegen.values import Conditions, negated
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.index import Index


class Facts:
    """Indices known to be at least zero. Immutable."""

    def __init__(self, known: Conditions = ()) -> None:
        self._known = known

    def assuming(self, conditions: Iterable[Index]) -> Facts:
        return Facts(self._known + tuple(reduced(each) for each in conditions if each.terms))

    def denying(self, conditions: Conditions) -> Facts:
        """What holds when a conjunction fails, which says something only if it has one member."""
        return self.assuming([negated(conditions[0])]) if len(conditions) == 1 else self

    def least(self, index: Index) -> int:
        best = index.constant
        for atom, coefficient in index.terms.items():
            if isinstance(atom, IterDomain):
                low, high = atom.low, atom.extent - 1
            else:
                low, high = atom.bounds_given(self.least(atom.operand), self.most(atom.operand))
            best += coefficient * (low if coefficient > 0 else high)
        for fact in self._known:
            atom, coefficient = next(iter(fact.terms.items()))
            times = index.terms.get(atom, 0) // coefficient
            if times > 0 and all(index.terms.get(a) == c * times for a, c in fact.terms.items()):
                best = max(best, self.least(index - fact * times))
        return best

    def most(self, index: Index) -> int:
        return -self.least(-index)

    def undecided(self, conditions: Iterable[Index]) -> Conditions | None:
        """Those that may or may not hold; None if one certainly fails."""
        tightest: dict[Index, Index] = {}  # of those that differ only in their constant
        for condition in conditions:
            if self.least(condition) >= 0:
                continue
            terms = Index(condition.terms)
            opposite = tightest.get(-terms)
            if self.most(condition) < 0 or (opposite and opposite.constant + condition.constant < 0):
                return None
            if condition.constant <= tightest.get(terms, condition).constant:
                tightest[terms] = condition
        return tuple(tightest.values())


def reduced(condition: Index) -> Index:
    """The same condition with no common factor in its coefficients."""
    step = gcd(*condition.terms.values())
    if step <= 1:
        return condition
    return Index({atom: c // step for atom, c in condition.terms.items()}, condition.constant // step)
