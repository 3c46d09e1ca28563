"""Kernels lay their results out as suits them. Everything else sees the strides that eager PyTorch gives."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from ray_msched.pytorch.symbols import Formula, formula_of

_ATEN = torch.ops.aten
# Beside the pointwise operators, these give the same values for any strides, in new memory.
_INDIFFERENT = (
    _ATEN.convolution.default,
    _ATEN._native_batch_norm_legit_no_training.default,
    _ATEN.max_pool2d_with_indices.default,
    _ATEN.avg_pool2d.default,
    _ATEN._adaptive_avg_pool2d.default,
    _ATEN.constant_pad_nd.default,
    _ATEN.cat.default,
    _ATEN.mean.dim,
)


def keep_traced_strides(
    graph: Graph,
    kernels: Mapping[Node, Sequence[Formula] | None],
    symbols: Set[Formula],
    numbers: Callable[[Sequence[Formula]], Any],
) -> None:
    """`kernels` take any strides, and give those that they map to. `numbers` evaluates formulas of `symbols`.

    A value is restored once for all its readers, so views of it share memory as they do in eager.
    """
    astray = set[Node]()  # the values whose strides may not be the traced ones
    restored: dict[Node, Node] = {}
    for node in list(graph.nodes):
        strays = [each for each in node.all_input_nodes if each in astray]
        if node in kernels:
            if kernels[node] is not None and kernels[node] != _strides(node):
                astray.add(node)
        elif strays and _is_indifferent(node) and set(free_symbols(node.meta.get("val"))) <= symbols:
            astray.add(node)
        else:
            for stray in strays:
                if stray not in restored:
                    with graph.inserting_before(node):
                        restored[stray] = graph.call_function(
                            _with_strides, (stray, numbers(_strides(stray)))
                        )
                node.replace_input_with(stray, restored[stray])


def _strides(node: Node) -> list[Formula]:
    return list(map(formula_of, node.meta["val"].stride()))


def _is_indifferent(node: Node) -> bool:
    if node.target is operator.getitem or node.target in _INDIFFERENT:
        return True
    if not isinstance(target := node.target, torch._ops.OpOverload) or target.namespace != "aten":
        return False
    is_plain = isinstance(node.meta.get("val"), torch.Tensor)
    # Random numbers are dealt out in the order of memory.
    return is_plain and torch.Tag.pointwise in target.tags and not (target.is_view or node.is_impure())


def _with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    moving = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if all(size == 1 or given == wanted for size, given, wanted in moving):
        return tensor.as_strided(tensor.shape, strides).detach()
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
