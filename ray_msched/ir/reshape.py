"""Reshape as in nvFuser: squeezes, splits, merges and broadcasts of iteration domains."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import reduce
from itertools import product
from math import gcd, prod
from typing import Any, Literal, NamedTuple

from ray_msched.errors import Error
from ray_msched.ir.affine import from_index
from ray_msched.ir.domain import IterDomain, Merge, Split, merge, split
from ray_msched.ir.expr import Axis, Read, post_order
from ray_msched.ir.index import ZERO, Index
from ray_msched.ir.limits import check_size
from ray_msched.ir.sizes import Extent, extent_of, index_of, sizes_in
from ray_msched.ir.tensor import Tensor, as_shape, label
from ray_msched.ir.walk import deduplicate


class ReshapeStep(NamedTuple):
    """`axis` counts in the input for a squeeze, in the output for a broadcast, else in the shape so far."""

    kind: Literal["squeeze", "split", "merge", "broadcast"]
    axis: int
    outer: int | None = None

    def __repr__(self) -> str:
        return f"{self.kind}({self.axis}{'' if self.outer is None else f', outer {self.outer}'})"


class Reshaped(Tensor):
    """An ordinary computed tensor, which also tells how its axes derive from the `root` domains."""

    __slots__ = ("root", "steps", "transforms")

    root: tuple[IterDomain, ...]
    steps: tuple[ReshapeStep, ...]
    transforms: tuple[Split | Merge, ...]


def reshape(tensor: Tensor, shape: Extent | Sequence[Extent], name: str | None = None) -> Reshaped:
    """The same elements in row-major order, in another shape. One extent may be -1."""
    if not isinstance(tensor, Tensor):
        raise Error(f"ms.reshape takes a whole tensor, not {tensor!r}.")
    name, target = label(name, f"{tensor.name[:40]}_reshaped"), as_shape(shape, least=-1)
    if sizes_in(tensor.shape + target):
        return _with_sizes(tensor, target, name)
    target = _resolved(tensor, target)
    check_size(name, target, tensor.dtype)
    root = _root(tensor)
    steps: list[ReshapeStep] = []
    transforms: list[Split | Merge] = []
    if 0 in target:  # nothing is ever read
        leaves = [IterDomain(extent) for extent in target]
    else:
        steps = reshape_steps(root, target)
        transforms, leaves = _apply(steps, root)
    indices = {leaf: Index.of(leaf) for leaf in leaves}
    for transform in reversed(transforms):
        whole, outer, inner = transform
        if isinstance(transform, Split):
            indices[whole] = Index.combine([(indices[outer], inner.extent), (indices[inner], 1)])
        else:
            indices[outer], indices[inner] = indices[whole] // inner.extent, indices[whole] % inner.extent
    for n, leaf in enumerate(leaves):
        leaf.name = f"i{n}"
    axes = {leaf: Axis(leaf) for leaf in leaves}
    body = Read(tensor, [from_index(indices.get(domain, ZERO), axes) for domain in root])
    result = Reshaped(name, target, tensor.dtype, list(axes.values()), deduplicate(body))
    result.root, result.steps, result.transforms = root, tuple(steps), tuple(transforms)
    return result


def _root(tensor: Tensor) -> tuple[IterDomain, ...]:
    """An axis of one element is a broadcast, unless the tensor's elements are computed from it."""
    used = set() if tensor.body is None else set(post_order(tensor.body))
    selects = [axis in used for axis in tensor.axes] or [False] * tensor.ndim
    return tuple(
        IterDomain(extent, f"i{n}", is_broadcast=extent == 1 and not selects[n])
        for n, extent in enumerate(tensor.shape)
    )


def reshape_steps(root: Sequence[IterDomain], target: Sequence[int]) -> list[ReshapeStep]:
    """The steps, in the order that they apply, between two shapes of one size, which is not zero.

    A broadcast axis is squeezed, and any other axis of one element is merged, unless it comes last.
    """
    source = [domain.extent for domain in root]
    squeezes, transforms, broadcasts = [], [], []
    taken = kept = 0  # input axes consumed; output axes made from them
    current: int | None = None
    for position, wanted in enumerate(target):
        if wanted == 1 and (current is not None or tuple(source[taken : taken + 1]) != (1,)):
            broadcasts.append(ReshapeStep("broadcast", position))
            continue
        while current != wanted:
            if wanted != 1 and taken < len(root) and root[taken].is_broadcast:
                squeezes.append(ReshapeStep("squeeze", taken))
            elif current is None:
                current = source[taken]
            elif current % wanted == 0:
                transforms.append(ReshapeStep("split", kept, wanted))
                break
            else:
                transforms.append(ReshapeStep("merge", kept))
                current *= source[taken]
            taken += 1
        current = None if current == wanted else current // wanted
        kept += 1
    squeezes += [ReshapeStep("squeeze", position) for position in range(taken, len(source))]
    return squeezes + transforms + broadcasts


def _apply(
    steps: list[ReshapeStep], root: Sequence[IterDomain]
) -> tuple[list[Split | Merge], list[IterDomain]]:
    domains = [domain for n, domain in enumerate(root) if ReshapeStep("squeeze", n) not in steps]
    transforms: list[Split | Merge] = []
    for kind, axis, outer in steps:
        if outer is not None:
            transforms.append(split(domains[axis], outer, inside=False, rfactor_product=True))
            domains[axis : axis + 1] = transforms[-1][1:]
        elif kind == "merge":
            transforms.append(merge(domains[axis], domains[axis + 1], rfactor_product=True))
            domains[axis : axis + 2] = [transforms[-1].whole]
        elif kind == "broadcast":
            domains.insert(axis, IterDomain(1, is_broadcast=True))
    return transforms, domains


def _resolved(tensor: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    size, known = prod(tensor.shape), prod(extent for extent in shape if extent != -1)
    if shape.count(-1) == 1 and known and size % known == 0:
        return tuple(size // known if extent == -1 else extent for extent in shape)
    if -1 in shape or known != size:
        raise Error(
            f"cannot reshape {tensor.name}, of shape {tensor.shape}, to {shape}. The new shape must hold "
            f"its {size} elements, with at most one -1, whose value the other extents decide."
        )
    return shape


def _with_sizes(tensor: Tensor, shape: tuple[Any, ...], name: str) -> Reshaped:
    """Each shortest run of axes that holds as many elements on both sides is reshaped by itself."""
    number, varying = _factors(tensor.shape)
    if shape.count(-1) == 1:
        known, others = _factors([each for each in shape if each != -1])
        rest = list((varying - others).elements())
        if known and not number % known and len(rest) < 2:
            shape = tuple(prod(rest, start=number // known) if each == -1 else each for each in shape)
    if -1 in shape or _factors(shape) != (number, varying):
        raise Error(
            f"cannot reshape {tensor.name}, of shape {tensor.shape}, to {shape}. Both must hold as many "
            "elements at every size, and no extent may be a product of sizes."
        )
    axes = [Axis(IterDomain(extent, f"i{n}")) for n, extent in enumerate(shape)]
    indices: list[Any] = []
    taken = 0
    while len(indices) < tensor.ndim:
        runs = product(range(len(indices) + 1, tensor.ndim + 1), range(taken, len(axes) + 1))
        end, stop = next(
            (e, s) for e, s in runs if _factors(tensor.shape[len(indices) : e]) == _factors(shape[taken:s])
        )
        source, run = tensor.shape[len(indices) : end], axes[taken:stop]
        flat: Any = reduce(lambda place, axis: place * axis.extent + axis, run[1:], run[0]) if run else 0
        places: list[Any] = []
        for extent in source[:0:-1]:
            flat, places = flat // extent, [flat % extent, *places]
        indices, taken = [*indices, flat, *places], taken + len(run)
    result = Reshaped(name, shape, tensor.dtype, axes, deduplicate(tensor[indices]))
    result.root = result.steps = result.transforms = ()
    return result


def _factors(shape: Sequence[Extent]) -> tuple[int, Counter[Any]]:
    """Its number of elements, as a whole number times extents that have no common factor."""
    number, varying = 1, Counter[Any]()
    for index in map(index_of, shape):
        common = gcd(index.constant, *index.terms.values())
        number *= common
        varying.update([extent_of(index // common)] if index.terms else [])
    return number, varying
