"""Telling when a model's weights must be packed again.

A tensor's version counter misses too much: fused optimisers, batch norm's statistics, inference mode. So a
weight's memory is marked copy-on-write, with no second owner. torch then clears the mark, and copies nothing,
whenever anything asks it for a pointer to write through.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    import torch

_T = TypeVar("_T")

_serials = itertools.count()
_contents: weakref.WeakKeyDictionary[Any, _Contents] = weakref.WeakKeyDictionary()  # by storage


def refresh_weights() -> None:
    """Make every compiled model pack its weights again, after a write that torch cannot see.

    Those are writes through a NumPy view or a pointer, by another process, or through `.data` to memory
    that torch did not allocate, such as a mapped file's.
    """
    _contents.clear()


class _Contents:
    """Stands for what one storage holds, and is replaced when that may have changed."""

    def __init__(self, weight: torch.Tensor) -> None:
        import torch

        self.serial = next(_serials)
        self._copies: dict[Hashable, torch.Tensor] = {}
        try:
            torch._lazy_clone(weight)
            self.still_hold: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
        except RuntimeError:  # only memory that torch allocated can be marked
            _watch_optimisers()
            self.still_hold = functools.partial(_equals_its_copy, self._copies)
            self.still_hold(weight)


def _equals_its_copy(copies: dict[Hashable, torch.Tensor], weight: torch.Tensor) -> bool:
    """For the writes that neither a version counter nor an optimiser tells of."""
    import torch

    if weight.ndim > 1 and not weight.is_inference():  # statistics are vectors
        return True
    place, bits = (
        (weight.storage_offset(), weight.shape),
        weight.detach().reshape(-1).contiguous().view(torch.uint8),
    )
    if place not in copies:
        copies[place] = bits.clone()
    return torch.equal(bits, copies[place])


@functools.cache
def _watch_optimisers() -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def forget(optimiser: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimiser.param_groups:
            for parameter in group["params"]:
                if parameter.is_cpu and not parameter.is_sparse:
                    _contents.pop(parameter.untyped_storage(), None)

    register_optimizer_step_post_hook(forget)


def _contents_of(weight: torch.Tensor) -> _Contents:
    storage = weight.untyped_storage()
    found = _contents.get(storage)
    if found is None or not found.still_hold(weight):
        found = _contents[storage] = _Contents(weight)
    return found


class Fresh(Generic[_T]):
    """`make(weights)`, kept for each set of weights until one of them changes or is freed."""

    def __init__(self, make: Callable[[Sequence[torch.Tensor]], _T]) -> None:
        self._make = make
        self._made: dict[Hashable, tuple[Hashable, _T, object]] = {}

    def __call__(self, weights: Sequence[torch.Tensor]) -> _T:
        key = tuple([(_contents_of(each).serial, each.storage_offset()) for each in weights])
        versions = tuple([0 if each.is_inference() else each._version for each in weights])
        known = self._made.get(key)
        if known is None or known[0] != versions:
            made = self._made
            watchers = [weakref.ref(_contents_of(each), lambda _: made.pop(key, None)) for each in weights]
            # From copies, since whatever asks for a weight's own pointer looks like a write.
            known = made[key] = versions, self._make([each.detach().clone() for each in weights]), watchers
        return known[1]
