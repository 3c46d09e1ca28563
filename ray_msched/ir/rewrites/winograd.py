"""Winograd's minimal filtering: a tile of a convolution from fewer multiplications than it has terms."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from fractions import Fraction

from ray_msched.ir.affine import affine_forms
from ray_msched.ir.dag import ComputeDAG
from ray_msched.ir.domain import IterDomain
from ray_msched.ir.expr import Axis, Const, Expr, Reduce, is_op, post_order, substitute
from ray_msched.ir.functions import all_of, where
from ray_msched.ir.index import Index
from ray_msched.ir.rewrites.stages import (
    axes_of,
    domains_of,
    has_gathers,
    read_at,
    replacing_stages,
    size_of,
    tabulated,
)
from ray_msched.ir.sizes import has_tail, tiles_in
from ray_msched.ir.tensor import Tensor

Matrix = list[list[Fraction]]

_POINTS = tuple(map(Fraction, ("0", "1", "-1", "2", "-2", "1/2", "-1/2")))  # and infinity
_LEAST_CHANNELS = 16  # on either side; with fewer, the transforms cost more than they save
_LEAST_TILES = 4


class Winograd:
    """For unit-stride windows of 3 to 5 in any layout.

    Each of `tiles` is a variant, and the larger err more.
    """

    def __init__(self, tiles: Sequence[int] = (4, 2)) -> None:
        self.tiles = tuple(tiles)

    def apply(self, dag: ComputeDAG) -> list[ComputeDAG]:
        return [
            variant
            for tile in (self.tiles if dag.tolerance else ())
            for variant in replacing_stages(dag, functools.partial(_transformed, tile=tile), f"tile={tile}")
        ]


def _transformed(stage: Tensor, tile: int) -> Tensor | None:
    body = stage.body
    if not isinstance(body, Reduce) or body.op != "sum" or body.dtype not in ("float32", "float64"):
        return None
    if not is_op(body.source, "mul") or has_gathers(body):
        return None
    for image, kernel in (body.source.args, body.source.args[::-1]):
        windows = [
            (axis, step.domain)
            for step in body.axes
            for axis in axes_of(stage)
            if not step.domain.varies
            if 3 <= step.extent <= min(5, len(_POINTS) + 2 - tile) and axis.extent >= tile
            if axis not in domains_of(kernel) and _slides(image, axis, step.domain)
        ]
        if windows and len({each for window in windows for each in window}) == 2 * len(windows):
            return _Convolution(stage, image, kernel, windows[-2:], tile).rewritten()
    return None


def _slides(image: Expr, axis: IterDomain, step: IterDomain) -> bool:
    """Whether it depends on the two only through their sum."""
    nodes = post_order(image)
    forms = affine_forms(nodes)
    outermost = [forms[arg] for node in nodes if node not in forms for arg in node.args if arg in forms]
    return step in domains_of(image) and all(_moves_together(index, axis, step) for index in outermost)


def _moves_together(index: Index, axis: IterDomain, step: IterDomain) -> bool:
    inner = (atom.operand for atom in index.terms if not isinstance(atom, IterDomain))
    return index.terms.get(axis) == index.terms.get(step) and all(
        _moves_together(each, axis, step) for each in inner
    )


class _Convolution:
    def __init__(
        self,
        stage: Tensor,
        image: Expr,
        kernel: Expr,
        windows: list[tuple[IterDomain, IterDomain]],
        tile: int,
    ) -> None:
        assert isinstance(stage.body, Reduce)
        self.stage, self.image, self.kernel, self.windows, self.tile = stage, image, kernel, windows, tile
        self.tiles = [IterDomain(tiles_in(axis.length, tile), f"{axis.name}_tile") for axis, _ in windows]
        self.points = [IterDomain(tile + step.extent - 1, f"{step.name}_point") for _, step in windows]
        self.matrices = [_matrices(tile, step.extent) for _, step in windows]
        taken = {each for window in windows for each in window}
        others = [each for each in axes_of(stage) if each not in taken]
        self.batch = [each for each in others if each in domains_of(image) and each not in domains_of(kernel)]
        self.filters = [each for each in others if each not in domains_of(image)]
        self.groups = [each for each in others if each not in self.batch + self.filters]
        self.channels = [axis.domain for axis in stage.body.axes if axis.domain not in taken]

    def rewritten(self) -> Tensor | None:
        tiles = self.batch + self.tiles
        if (
            min(size_of(self.channels), size_of(self.filters)) < _LEAST_CHANNELS
            or size_of(tiles) < _LEAST_TILES
        ):
            return None
        name, outer = self.stage.name, self.points + self.groups
        places = [IterDomain(point.extent, "place") for point in self.points]
        image = self._along_each(
            f"{name}_image", self._patch(places), places, 0, self.groups + tiles, self.channels
        )
        kernel = self._along_each(
            f"{name}_kernel",
            self.kernel,
            [step for _, step in self.windows],
            1,
            self.groups + self.channels,
            self.filters,
        )
        images, kernels, products = (
            outer + each
            for each in (tiles + self.channels, self.channels + self.filters, tiles + self.filters)
        )
        term = read_at(tabulated(f"{name}_images", images, image), images) * read_at(
            tabulated(f"{name}_kernels", kernels, kernel), kernels
        )
        value = read_at(tabulated(f"{name}_products", products, term, "sum", self.channels), products)
        within = [IterDomain(self.tile, "within") for _ in self.windows]
        value = self._along_each(
            f"{name}_output", value, self.points, 2, self.groups + tiles, self.filters, within
        )
        values: dict[IterDomain, Expr] = {}
        for (axis, _), tile, place in zip(self.windows, self.tiles, within, strict=True):
            values |= {tile: Axis(axis) // self.tile, place: Axis(axis) % self.tile}
        return tabulated(name, axes_of(self.stage), substitute(value, values))

    def _patch(self, places: list[IterDomain]) -> Expr:
        """The image under a tile; zero beyond what the last output reads."""
        values: dict[IterDomain, Expr] = {}
        inside = []
        for (axis, step), tile, place in zip(self.windows, self.tiles, places, strict=True):
            values |= {axis: Axis(tile) * self.tile + Axis(place), step: Const(0, "int64")}
            inside += (
                [values[axis] < axis.length + step.extent - 1] if has_tail(axis.length, self.tile) else []
            )
        patch = substitute(self.image, values)
        return where(all_of(inside), patch, 0) if inside else patch

    def _along_each(
        self,
        name: str,
        value: Expr,
        sources: list[IterDomain],
        which: int,
        outer: list[IterDomain],
        inner: list[IterDomain],
        targets: list[IterDomain] | None = None,
    ) -> Expr:
        """One of the three transforms, a window's axis at a time. Each pass but the last is a stage."""
        targets = targets or self.points
        for number, (source, target) in enumerate(zip(sources, targets, strict=True)):
            if number:
                domains = outer + sources[number:] + targets[:number] + inner
                value = read_at(tabulated(name, domains, value), domains)
            terms = [substitute(value, {source: Const(place, "int64")}) for place in range(source.extent)]
            *rows, value = (_combination(row, terms) for row in self.matrices[number][which])
            for place, row in enumerate(rows):
                value = where(Axis(target) == place, row, value)
        return value


def _combination(weights: Sequence[Fraction], terms: Sequence[Expr]) -> Expr:
    """Terms of equal weight are added before they are scaled."""
    sums: dict[Fraction, tuple[Fraction, Expr]] = {}
    for weight, term in zip(weights, terms, strict=True):
        if (first := sums.get(abs(weight))) is not None:
            sums[abs(weight)] = first[0], first[1] + term if first[0] == weight else first[1] - term
        elif weight:
            sums[abs(weight)] = weight, term
    scaled = [total if weight == 1 else float(weight) * total for weight, total in sums.values()]
    return functools.reduce(operator.add, scaled)


@functools.cache
def _matrices(tile: int, window: int) -> tuple[Matrix, Matrix, Matrix]:
    """The transforms of the image, the kernel and the output, by Toom and Cook's interpolation."""
    points = _POINTS[: tile + window - 2]

    def vanishing_at(roots: Sequence[Fraction]) -> list[Fraction]:
        coefficients = [Fraction(1)]
        for root in roots:
            coefficients = [
                low - root * same
                for low, same in zip([Fraction(0), *coefficients], [*coefficients, Fraction(0)], strict=True)
            ]
        return [*coefficients, Fraction(0)][: len(points) + 1]

    def powers(count: int) -> Matrix:
        return [[point**n for n in range(count)] for point in points] + [
            [Fraction(n == count - 1) for n in range(count)]
        ]

    others = [[each for each in points if each != point] for point in points]
    scales = [math.prod(point - each for each in rest) for point, rest in zip(points, others, strict=True)]
    kernel = [[each / scale for each in row] for row, scale in zip(powers(window), [*scales, 1], strict=True)]
    return (
        [*map(vanishing_at, others), vanishing_at(points)],
        kernel,
        [list(row) for row in zip(*powers(tile), strict=True)],
    )
