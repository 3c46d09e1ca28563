"""Ansor's access analysis: what the pattern of reads says about inlining, tiling and fusion."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from ray_msched.errors import Error
from ray_msched.ir.expr import Axis, Const, Expr, Read, Reduce, is_op, post_order
from ray_msched.ir.tensor import Previous, Tensor


class AccessAnalyzer:
    """Answers for the given tensors, which come producers first.

    The answers are hints, not proofs: a shifted read such as `B[i - 1, j]` counts as element-wise.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._nodes = {tensor: [] if tensor.body is None else post_order(tensor.body) for tensor in tensors}
        self._reads: dict[Tensor, dict[Tensor, list[Read]]] = {tensor: {} for tensor in tensors}
        self._readers: dict[Tensor, list[Tensor]] = {tensor: [] for tensor in tensors}
        for tensor, nodes in self._nodes.items():
            for node in nodes:
                if isinstance(node, Read) and not isinstance(node.tensor, Previous):
                    self._reads[tensor].setdefault(node.tensor, []).append(node)
            for producer in self._reads[tensor]:
                self._readers[producer].append(tensor)

    def is_simple_access(self, tensor: Tensor) -> bool:
        """Every index that it reads at is a constant, or one of its own axes ± a constant."""
        return all(_axes_read(tensor, read) is not None for read in self._all_reads(tensor))

    def is_strictly_inlineable(self, tensor: Tensor) -> bool:
        """A computation with simple reads in axis order, no branch and no exp; or one with no reads."""
        patterns = [_axes_read(tensor, read) for read in self._all_reads(tensor)]
        if not patterns:
            return tensor.body is not None
        in_order = all(axes is not None and axes == sorted(set(axes)) for axes in patterns)
        return in_order and not any(is_op(node, "where", "exp") for node in self._nodes[tensor])

    def needs_multi_level_tiling(self, tensor: Tensor) -> bool:
        """Whether it reuses data: two producers, or one under a reduction, do not vary along some axis."""
        spatial = {axis for axis in tensor.axes if axis.domain.extent > 1}
        reused = sum(
            not spatial <= {node for read in reads for node in post_order(read)}
            for reads in self._reads[self._known(tensor)].values()
        )
        return reused >= (1 if any(isinstance(node, Reduce) for node in self._nodes[tensor]) else 2)

    def is_output(self, tensor: Tensor) -> bool:
        """A computation that nobody reads."""
        return not self._readers[self._known(tensor)] and tensor.body is not None

    def direct_producers(self, tensor: Tensor) -> set[Tensor]:
        return set(self._reads[self._known(tensor)])

    def producers(self, tensor: Tensor, inlined: Collection[Tensor] = ()) -> set[Tensor]:
        """What it reads, looking through the inlined tensors."""
        return _neighbours(self._reads, self._known(tensor), set(inlined))

    def consumers(self, tensor: Tensor, inlined: Collection[Tensor] = ()) -> set[Tensor]:
        """What reads it, looking through the inlined tensors."""
        return _neighbours(self._readers, self._known(tensor), set(inlined))

    def num_common_outer_iterator(self, tensor: Tensor, target: Tensor) -> int:
        """How many outer loops every read on every path from `tensor` to `target` keeps; 0 with no path."""
        common = {self._known(tensor): tensor.ndim}
        for consumer, producers in self._reads.items():
            if counts := [
                min(common[producer], *(_leading_axes(consumer, read) for read in reads))
                for producer, reads in producers.items()
                if producer in common
            ]:
                common[consumer] = min(counts)
        return common.get(self._known(target), 0)

    def element_wise_match(self, tensor: Tensor, target: Tensor) -> bool:
        """Whether a chain of sole consumers, each of the same shape and read in order, leads to `target`."""
        self._known(target)
        while self._known(tensor) is not target:
            if len(self._readers[tensor]) != 1 or tensor.body is None:
                return False
            (consumer,) = self._readers[tensor]
            in_order = list(range(tensor.ndim))
            if consumer.shape != tensor.shape or any(
                _axes_read(consumer, read) != in_order for read in self._reads[consumer][tensor]
            ):
                return False
            tensor = consumer
        return True

    def _known(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Tensor) or tensor not in self._nodes:
            raise Error(
                f"{tensor!r} is not part of this computation. Ask dag.analyzer about dag.tensors, "
                "and dag.stage_analyzer about dag.stages."
            )
        return tensor

    def _all_reads(self, tensor: Tensor) -> list[Read]:
        return [read for reads in self._reads[self._known(tensor)].values() for read in reads]


def _neighbours(
    edges: Mapping[Tensor, Collection[Tensor]], start: Tensor, inlined: set[Tensor]
) -> set[Tensor]:
    seen: set[Tensor] = set()
    stack = [start]
    while stack:
        fresh = set(edges[stack.pop()]) - seen
        seen |= fresh
        stack += fresh & inlined
    return seen - inlined


def _unshifted(index: Expr) -> Expr:
    """The index without the constants that are added to it or taken from it."""
    while is_op(index, "add", "sub"):
        left, right = index.args
        if isinstance(right, Const):
            index = left
        elif isinstance(left, Const) and is_op(index, "add"):
            index = right
        else:
            break
    return index


def _axes_read(tensor: Tensor, read: Read) -> list[int] | None:
    """The positions of the tensor's axes that a simple read uses, in order; None for any other read."""
    position: dict[Expr, int] = {axis: n for n, axis in enumerate(tensor.axes)}
    moving = [index for index in map(_unshifted, read.args) if not isinstance(index, Const)]
    if all(isinstance(index, Axis) and index in position for index in moving):
        return [position[index] for index in moving]
    return None


def _leading_axes(consumer: Tensor, read: Read) -> int:
    count = 0
    for axis, index, extent in zip(consumer.axes, read.args, read.tensor.shape, strict=False):
        if axis.extent != extent or _unshifted(index) is not axis:
            break
        count += 1
    return count
