"""Region analysis: which part of a tensor is read in one iteration of a loop."""

from __future__ import annotations

from collections.abc import Callable
from math import gcd

from ray_msched.ir.domain import IterDomain, SizeDomain, Split
from ray_msched.ir.index import ZERO, Division, Index, Piecewise
from ray_msched.ir.pieces import line, summed
from ray_msched.ir.sizes import Extent, index_of
from ray_msched.schedule.state import THREAD_KINDS, Box, Scope, Stage, State

# The values from an offset, which depends only on outer loops, up to that offset plus a width.
Span = tuple[Index, int]


def region_read(state: State, stage: Stage, loop: IterDomain) -> Box:
    """A box of constant shape around all that the stage's consumers read under `loop`.

    It may reach outside the tensor, where the stage's guards clip it. A shared box is united over
    threads, and covers tails too, so that whole tiles can read it with no test.
    """
    is_shared = stage.scope is Scope.SHARED
    fixed = state.loops_through(loop)
    if is_shared:
        fixed = [each for each in fixed if state.kinds.get(each) not in THREAD_KINDS]
    spans = _DomainSpans(state, set(fixed), covers_tails=is_shared)
    shape = stage.tensor.capacity
    united: list[Span | None] = [None] * len(shape)
    for consumer in state.consumers(stage):
        point = dict(zip(consumer.definition.all_axes, consumer.point, strict=True))

        def axis_span(axis: IterDomain, point: dict[IterDomain, Index] = point) -> Span:
            return _index_span(point[axis], spans.of)

        for access in consumer.definition.reads_of(stage.tensor):
            for dim, index in enumerate(access.indices):
                # What is known of a clamp holds only inside the consumer's own shape, which tails leave.
                is_anywhere = index is None or (is_shared and _has_edge(index))
                span = (
                    (ZERO, shape[dim] - 1) if is_anywhere or index is None else _index_span(index, axis_span)
                )
                united[dim] = _unite(united[dim] or span, span, shape[dim])
    found = [span or (ZERO, 0) for span in united]
    found = [
        (ZERO, axis.extent - 1) if axis.is_ordered else span
        for axis, span in zip(stage.definition.axes, found, strict=True)
    ]
    if not is_shared:
        found = list(map(_clip, found, shape))
    return Box(tuple(offset for offset, _ in found), tuple(width + 1 for _, width in found))


def bounds_guards(point: tuple[Index, ...], shape: tuple[Extent, ...]) -> tuple[Index, ...]:
    """The conditions, each `index >= 0`, that keep a point inside a tensor and may fail."""
    guards = []
    for index, extent in zip(point, shape, strict=True):
        low, high = index.bounds()
        if low < 0:
            guards.append(index)
        if not isinstance(extent, int):
            guards += [each for each in [index_of(extent) - 1 - index] if each.bounds()[0] < 0]
        elif high >= extent:
            guards.append(-index + (extent - 1))
    return tuple(guards)


class _DomainSpans:
    """The span of each iteration domain while the `fixed` loops stand still and the others run."""

    def __init__(self, state: State, fixed: set[IterDomain], covers_tails: bool) -> None:
        self._uses, self._fixed, self._covers_tails = state.uses, fixed, covers_tails

    def of(self, domain: IterDomain) -> Span:
        use = self._uses.get(domain)
        if use is None:
            return (Index.of(domain), 0) if domain in self._fixed else (ZERO, domain.extent - 1)
        factor = use.inner.extent
        if isinstance(use, Split):
            (outer, outer_width), (inner, inner_width) = self.of(use.outer), self.of(use.inner)
            offset, width = outer * factor + inner, outer_width * factor + inner_width
        else:
            offset, width = _divide(self.of(use.whole), factor, remainder=domain is use.inner)
        if offset.terms or self._covers_tails:
            return offset, width
        return offset, min(width, domain.extent - 1 - offset.constant)  # as the tail's guard keeps it


def _index_span(index: Index, domain_span: Callable[[IterDomain], Span]) -> Span:
    offset, width = Index({}, index.constant), 0
    for atom, coefficient in index.terms.items():
        if isinstance(atom, IterDomain):
            start, reach = (Index.of(atom), 0) if isinstance(atom, SizeDomain) else domain_span(atom)
        elif isinstance(atom, Piecewise):
            start, reach = _around_interior(atom, domain_span)
        else:
            assert isinstance(atom, Division)
            start, reach = _divide(_index_span(atom.dividend, domain_span), atom.divisor, atom.remainder)
        offset = offset + (start if coefficient > 0 else start + reach) * coefficient
        width += abs(coefficient) * reach
    return offset, width


def _around_interior(atom: Piecewise, domain_span: Callable[[IterDomain], Span]) -> Span:
    """The span of its interior's line, widened by how far the edges stray from that."""
    slope = atom.interior[0].slope
    offset, width = _index_span(atom.operand * slope, domain_span)
    low, high = Index.of(atom._replace(pieces=summed(atom.pieces, line(-slope, 0)))).bounds()
    return offset + low, width + high - low


def _has_edge(index: Index) -> bool:
    atoms = (atom for atom in index.terms if not isinstance(atom, IterDomain))
    return any(isinstance(atom, Piecewise) or _has_edge(atom.operand) for atom in atoms)


def _divide(span: Span, divisor: int, remainder: bool) -> Span:
    offset, width = span
    step = gcd(divisor, *offset.terms.values())
    largest_remainder = divisor - step + offset.constant % step
    carries = (largest_remainder + width) // divisor
    if not remainder:
        return offset // divisor, carries
    return (ZERO, divisor - 1) if carries else (offset % divisor, width)


def _unite(first: Span, second: Span, extent: int) -> Span:
    (a, a_width), (b, b_width) = first, second
    if a.terms != b.terms:
        return ZERO, extent - 1
    low = min(a.constant, b.constant)
    return Index(a.terms, low), max(a.constant + a_width, b.constant + b_width) - low


def _clip(span: Span, extent: int) -> Span:
    offset, width = span
    if offset.terms:
        return span if width < extent - 1 else (ZERO, extent - 1)
    low = min(max(offset.constant, 0), extent - 1)
    return Index({}, low), max(min(offset.constant + width, extent - 1) - low, 0)
