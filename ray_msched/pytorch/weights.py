"""Matrices of weights that are laid out, and perhaps quantised, once for every schedule that reads them.

A matrix (k, n) is cut into panels of 64 columns, each of which is stored row by row. Every register tile
reads that well, so the bands of a sized kernel need no packed copies of their own.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ray_msched import ir
from ray_msched.errors import Error
from ray_msched.ir import Expr
from ray_msched.ir.dtypes import HALF_FLOATS
from ray_msched.ir.sizes import tiles_in
from ray_msched.pytorch.importer import Importer, dtype_of, example_of, name_of

_WIDTH = 64
GROUPS = {"int8": 64, "int4": 32}  # the rows that share a scale


def checked_weights(weights: Any) -> str | None:
    if weights not in (None, "bfloat16", *GROUPS):
        raise Error(f"weights is None, 'bfloat16', 'int8' or 'int4', not {weights!r}.")
    return weights


def is_worth_panels(importer: Importer, node: Node) -> bool:
    is_shared = bool(importer.scope.weights or importer.scope.ranges)
    is_float = dtype_of(node) in ("float32", *HALF_FLOATS)
    return is_shared and node in importer.constants and is_float and example_of(node).ndim == 2


def panels(importer: Importer, node: Node, transposed: bool = False) -> Callable[[Expr, Expr], Expr]:
    """The element at `(k, j)` of a constant matrix, as float32."""
    while name_of(node) == "t":  # so that a tied embedding is stored once
        node, transposed = node.all_input_nodes[0], not transposed
    rows, columns = importer.shape(node)[:: -1 if transposed else 1]
    return panels_of(importer, rows, columns, dtype_of(node), torch.t if transposed else torch.detach, node)


def panels_of(
    importer: Importer, rows: int, columns: int, dtype: str, matrix: Callable[..., torch.Tensor], *nodes: Node
) -> Callable[[Expr, Expr], Expr]:
    """`matrix` makes it from the nodes' values."""
    kind, width = importer.scope.weights or dtype, min(columns, _WIDTH)

    def stored(part: str, count: int, dtype: str) -> Callable[[Expr, Expr], Expr]:
        shape, derive = (tiles_in(columns, width), count, width), _Part(matrix, kind, part, width)
        tensor = importer.derived(shape, (0, 1, 2), derive, *nodes, dtype=dtype, may_pack=False).tensor
        return lambda row, j: tensor[j // width, row, j % width]

    if kind not in GROUPS:
        values = stored("values", rows, kind)
        return lambda k, j: values(k, j).astype("float32")
    group, groups = GROUPS[kind], tiles_in(rows, GROUPS[kind])
    if kind == "int8":
        codes, scales = stored("codes", groups * group, "int8"), stored("scales", groups, "float32")
        return lambda k, j: codes(k, j).astype("float32") * scales(k // group, j)
    pairs = stored("codes", groups * group // 2, "uint8")
    scales, zeros = (stored(part, groups, "bfloat16") for part in ("scales", "zeros"))

    def element(k: Expr, j: Expr) -> Expr:
        code = ir.where(k % 2 == 0, pairs(k // 2, j) & 15, pairs(k // 2, j) >> 4).astype("float32")
        return code * scales(k // group, j).astype("float32") + zeros(k // group, j).astype("float32")

    return element


@dataclass(frozen=True)
class _Part:
    """Makes one of the arrays that a matrix is stored as. Equal ones make the same array."""

    matrix: Callable[..., torch.Tensor]
    kind: str
    part: str
    width: int

    def __call__(self, *values: torch.Tensor) -> torch.Tensor:
        matrix, group = self.matrix(*values), GROUPS.get(self.kind, 1)
        matrix = torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % self.width, 0, -len(matrix) % group))
        if self.kind in GROUPS:
            matrix = _quantised(matrix.float().unflatten(0, (-1, group)), self.kind)[self.part].flatten(0, 1)
        else:
            matrix = matrix.to(getattr(torch, self.kind))
        return matrix.unflatten(1, (-1, self.width)).transpose(0, 1)


def _quantised(groups: torch.Tensor, kind: str) -> dict[str, torch.Tensor]:
    """To the nearest level. Eight bits are symmetric about zero, and four span each group's own range."""
    if not groups.isfinite().all():
        raise Error(
            f"This model has weights that are not finite, which {kind} cannot hold. Use weights=None."
        )
    if kind == "int8":
        scales = groups.abs().amax(1, keepdim=True) / 127
        return {"codes": (groups / scales).nan_to_num().round().to(torch.int8), "scales": scales}
    zeros = groups.amin(1, keepdim=True).bfloat16()
    scales = ((groups.amax(1, keepdim=True) - zeros.float()) / 15).bfloat16()
    codes = ((groups - zeros.float()) / scales.float()).nan_to_num().round().clamp(0, 15).to(torch.uint8)
    return {"codes": codes[:, ::2] | codes[:, 1::2] << 4, "scales": scales, "zeros": zeros}
