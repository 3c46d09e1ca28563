"""Putting a model back as it was, after a call that may have changed its state."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from torch.utils import _pytree as pytree


def copied(inputs: Any) -> Any:
    """A deep copy, whose tensors keep their strides and share memory as the originals do."""
    leaves = (leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, torch.Tensor))
    memo: dict[int, Any] = {}
    for leaf in leaves:
        if not leaf.is_leaf:  # which deepcopy refuses
            memo[id(leaf)] = copy.deepcopy(leaf.detach(), memo)
    try:
        return copy.deepcopy(inputs, memo)
    except (TypeError, RuntimeError):  # it holds a lock, say: `Undo` still restores its tensors
        return inputs


class Undo:
    """On leaving, restores the tensors, containers and modules that it was told to `watch`."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[Any, Any]] = {}

    def __enter__(self) -> Self:
        return self

    def watch(self, *values: Any) -> None:
        pending = list(values)
        while pending:
            if id(value := pending.pop()) not in self._saved:
                self._saved[id(value)] = value, _contents(value)
                pending += _parts(value)

    def __exit__(self, *_: object) -> None:
        for value, contents in reversed(self._saved.values()):  # of two views, the earlier copy stands
            if isinstance(value, torch.Tensor) and contents is not None:
                _restore(value, *contents)
            elif isinstance(value, list):
                value[:] = contents
            elif isinstance(value, dict) and _identities(value) != _identities(contents):
                value.clear()
                value.update(contents)


def _contents(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return (value.detach(), value.detach().clone()) if value.layout is torch.strided else None
    return dict(value) if isinstance(value, dict) else list(value) if isinstance(value, list) else None


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, torch.nn.Module):
        return [vars(value)]
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return [value.__self__]
    return _models_used_by(value) if inspect.isfunction(value) else ()


def _models_used_by(function: Any) -> Iterator[Any]:
    used = inspect.getclosurevars(function)
    found = (*used.nonlocals.values(), *used.globals.values())
    return (each for each in found if isinstance(each, torch.nn.Module | torch.Tensor))


def _identities(mapping: dict[Any, Any]) -> list[tuple[Any, int]]:
    return [(key, id(value)) for key, value in mapping.items()]


def _restore(tensor: torch.Tensor, memory: torch.Tensor, values: torch.Tensor) -> None:
    with torch.inference_mode(memory.is_inference()), torch.no_grad():
        if not memory.is_meta and not ((memory == values) | (memory.isnan() & values.isnan())).all():
            memory.copy_(values)
        if not memory.is_meta and not tensor.is_set_to(memory):
            tensor.data = memory
