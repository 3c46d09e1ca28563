"""A whole computation: its inputs, its outputs and everything between them."""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import Any

from ray_msched.errors import Error
from ray_msched.ir import serialize
from ray_msched.ir.analyzer import AccessAnalyzer
from ray_msched.ir.bounds import check_bounds
from ray_msched.ir.domain import SizeDomain
from ray_msched.ir.expr import Axis, Reduce, SizeValue, post_order
from ray_msched.ir.flops import flop_count
from ray_msched.ir.limits import check_stage_count
from ray_msched.ir.normal_form import normalize
from ray_msched.ir.sizes import Extent, Size, index_of, sizes_in, solved
from ray_msched.ir.tensor import Tensor, as_shape, label
from ray_msched.ir.walk import reads


class ComputeDAG:
    """A checked computation. A kernel takes `inputs` and returns `outputs`, in these orders.

    `tensors` are the user's own, inputs and then producers first. `stages` are the same computation in the
    normal form that scheduling works on, and `results` are the stages that fill the outputs.
    `stage_of` maps each of the user's tensors to its stage, and each input to itself.

    `sizes` are those that its shapes depend on, each with its `name`, `low`, `high` and `typical`.

    `tolerance` allows rewrites that are exact over the reals, and whose error on finite inputs stays within
    that share of an output's largest magnitude.
    """

    def __init__(
        self,
        inputs: Tensor | Sequence[Tensor],
        outputs: Tensor | Sequence[Tensor],
        name: str | None = None,
        *,
        tolerance: float | None = None,
    ) -> None:
        self.tolerance = checked_tolerance(tolerance)
        self.inputs = _tensor_tuple(inputs, "inputs")
        self.outputs = _tensor_tuple(outputs, "outputs")
        if not self.outputs:
            raise Error("a ComputeDAG needs an output. Write ms.ComputeDAG([inputs], [outputs]).")
        self.tensors = _producers_first(self.inputs, self.outputs)
        self.sizes = _sizes(self.inputs + self.outputs, self.tensors)
        for tensor in self.tensors:
            check_bounds(tensor)
        self.stages, self.results, self.stage_of = normalize(self.tensors, self.outputs)
        self.name = label(name, ", ".join(map(repr, self.outputs[:3])) + ", ..." * (len(self.outputs) > 3))

    @cached_property
    def flop_count(self) -> int:
        """With every size at its greatest."""
        return sum(map(flop_count, self.tensors))

    @cached_property
    def analyzer(self) -> AccessAnalyzer:
        """Ansor's queries, on `tensors`."""
        return AccessAnalyzer(self.tensors)

    @cached_property
    def stage_analyzer(self) -> AccessAnalyzer:
        """The same queries, on `inputs` and `stages`."""
        return AccessAnalyzer(self.inputs + self.stages)

    @cached_property
    def structural_hash(self) -> str:
        """Equal for computations that differ only in their names."""
        structure, _ = self._encoded()
        return hashlib.sha256(json.dumps(structure, sort_keys=True).encode()).hexdigest()[:32]

    def with_tolerance(self, tolerance: float | None) -> ComputeDAG:
        if checked_tolerance(tolerance) == self.tolerance:
            return self
        other = copy.copy(self)
        vars(other).pop("structural_hash", None)
        other.tolerance = checked_tolerance(tolerance)
        return other

    def at(self, values: Mapping[str, Extent]) -> ComputeDAG:
        """The same computation with those sizes, by name, fixed at a number or narrowed to another size."""
        known = {each.name: each for each in self.sizes}
        for name, value in values.items():
            if name not in known:
                raise Error(f"{self.name} has no size {name!r}. Its sizes are {list(self.sizes)}.")
            low, high = index_of(*as_shape([value])).bounds()
            if not known[name].low <= low <= high <= known[name].high:
                raise Error(f"{name} cannot be {value}. Stay within {known[name]}.")
        sizes = as_shape([values.get(each.name, Size(SizeValue(each))) for each in self.sizes])
        return ComputeDAG(*serialize.decode(*self._encoded(), sizes), self.name, tolerance=self.tolerance)

    def as_json(self) -> dict[str, Any]:
        structure, labels = self._encoded()
        return {
            "version": serialize.version_of(structure),
            "name": self.name,
            "structure": structure,
            "labels": labels,
        }

    def _encoded(self) -> tuple[dict[str, Any], list[list[str]]]:
        structure, labels = serialize.encode(self.tensors, self.outputs, self.sizes)
        return structure | ({"tolerance": self.tolerance} if self.tolerance else {}), labels

    def __copy__(self) -> ComputeDAG:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    @classmethod
    def from_json(cls, obj: Any) -> ComputeDAG:
        """Rebuild what `as_json` gave, with every check that a new computation gets."""
        try:
            if obj["version"] in range(1, serialize.VERSION + 1):
                tensors = serialize.decode(obj["structure"], obj["labels"])
                return cls(*tensors, name=obj["name"], tolerance=obj["structure"].get("tolerance"))
        except (Error, ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise Error(f"this is not a stored ComputeDAG, or it is damaged: {error!r}.") from error
        raise Error(
            f"this ComputeDAG is stored in format {obj['version']!r}, and this ray-msched reads up to format "
            f"{serialize.VERSION}. Upgrade ray-msched."
        )

    def __reduce__(self) -> tuple[Callable[[Any], ComputeDAG], tuple[dict[str, Any]]]:
        return ComputeDAG.from_json, (self.as_json(),)

    def __repr__(self) -> str:
        return f"ComputeDAG({self.name})"

    def __str__(self) -> str:
        return "\n".join(
            repr(tensor)
            if tensor.body is None
            else f"{tensor.name}[{', '.join(axis.name for axis in tensor.axes) or '()'}] = {tensor.body}"
            for tensor in self.tensors
        )


def checked_tolerance(tolerance: Any) -> float | None:
    """None for zero too."""
    if tolerance is not None and (
        isinstance(tolerance, bool) or not isinstance(tolerance, Real) or not 0 <= float(tolerance) < 1
    ):
        raise Error(f"a tolerance is a share of the largest output, such as 1e-4, not {tolerance!r}.")
    return float(tolerance) if tolerance else None


def _sizes(arguments: Sequence[Tensor], tensors: Sequence[Tensor]) -> tuple[SizeDomain, ...]:
    extents = [extent for tensor in arguments for extent in tensor.shape]
    used = dict.fromkeys(sizes_in(extents))
    for tensor in tensors:
        for node in () if tensor.body is None else (*tensor.axes, *post_order(tensor.body)):
            axes = node.axes if isinstance(node, Reduce) else [node] if isinstance(node, Axis) else []
            found = [node.domain] if isinstance(node, SizeValue) else sizes_in(axis.extent for axis in axes)
            used |= dict.fromkeys(found)
    readable = solved((extent, 1) for extent in extents)
    for each in used:
        if twins := [other for other in used if other.name == each.name and other is not each]:
            raise Error(
                f"two sizes have one name: {each} and {twins[0]}. Use one of them, or rename the other."
            )
        if each not in readable:
            raise Error(
                f"a kernel could not read the size {each.name} from its arguments' shapes. Give an input or "
                f"an output the extent {each.name}."
            )
    return tuple(used)


def _tensor_tuple(given: Any, role: str) -> tuple[Tensor, ...]:
    tensors = tuple(given) if isinstance(given, list | tuple) else (given,)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise Error(
                f"the {role} of a ComputeDAG are a list of tensors from ms.placeholder or ms.compute, "
                f"but one is a {type(tensor).__name__}."
            )
    return tensors


def _producers_first(inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    order: dict[Tensor, None] = {}
    for tensor in inputs:
        if tensor.body is not None:
            raise Error(f"{tensor.name} is computed, so it cannot be an input. List placeholders only.")
        if tensor in order:
            raise Error(f"{tensor.name} is listed twice among the inputs. List each once.")
        order[tensor] = None
    seen = set(inputs)
    stack: list[tuple[Tensor | None, Iterator[Tensor]]] = [(None, iter(outputs))]
    while stack:
        consumer, producers = stack[-1]
        producer = next((tensor for tensor in producers if tensor not in seen), None)
        if producer is None:
            stack.pop()
            if consumer is not None:
                order[consumer] = None
        elif producer.body is None:
            raise Error(f"the placeholder {producer} is used, but is not among the inputs. Add it to them.")
        else:
            seen.add(producer)
            check_stage_count(len(seen) - len(inputs))
            sources = [read.tensor for read in reads(producer.body) if read.tensor is not producer.previous]
            stack.append((producer, iter(sources)))
    return tuple(order)
