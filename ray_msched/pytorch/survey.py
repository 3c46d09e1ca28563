"""Running a model once, to find its subgraphs and the values that they see."""

from __future__ import annotations

import types
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from ray_msched.errors import Error
from ray_msched.pytorch.capture import activation_shapes, compiled, weight_nodes
from ray_msched.pytorch.exported import Traced
from ray_msched.pytorch.importer import example_of, name_of
from ray_msched.pytorch.layers import UPDATES
from ray_msched.pytorch.partition import Partition, Subgraph, partition
from ray_msched.pytorch.race import Values
from ray_msched.pytorch.symbols import bounds_of, formula_of
from ray_msched.pytorch.undo import Undo, copied


@dataclass
class Use:
    """Equal subgraphs: the first of them, and what the example inputs gave its graph's nodes."""

    subgraph: Subgraph
    values: Values
    count: int = 0


class Survey:
    """Either way of running leaves the model and the inputs as they were."""

    def __init__(self) -> None:
        self.uses: dict[str, Use] = {}
        self.left: dict[tuple[str, str], list[tuple[Node, Values]]] = defaultdict(list)
        self.shapes: set[str] = set()
        self.ranges: set[tuple[int, int]] = set()
        self.constants: set[Node] = set()
        self._undo = Undo()

    def run_compiled(self, model: Callable[..., Any], inputs: Any) -> None:
        """As torch.compile sees it, which may be in several graphs."""
        given = copied(inputs)

        def call() -> Any:
            return model(**given) if isinstance(given, Mapping) else model(*given)

        # torch.compile remembers shapes by code object, and the user's own call should start afresh.
        fresh = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
        with self._undo:
            self._undo.watch(model, inputs)
            torch.compile(
                fresh, backend=lambda graph, values: compiled(graph, values, self._noting), dynamic=False
            )()

    def _noting(self, module: GraphModule, weights: Collection[int]) -> Callable[..., Any]:
        found = partition(module.graph, weight_nodes(module, weights))

        def run(*values: Any) -> Any:
            self._undo.watch(*values)
            interpreter = Interpreter(module, garbage_collect_values=False)
            results = interpreter.run(*values)
            self.shapes.add(activation_shapes(values, weights))
            self.note(found, interpreter.env)
            return results

        return run

    def run_exported(self, model: Traced, weights: str | None) -> None:
        values = [model.values[each] for each in model.module.graph.find_nodes(op="placeholder")]
        if any(each is None for each in values):
            raise Error("This exported program has no example inputs. Export and save it again, with them.")
        interpreter = Interpreter(model.module, garbage_collect_values=False)
        is_state = (each in model.state for each in model.module.graph.find_nodes(op="placeholder"))
        interpreter.run(*(v.clone() if changes else v for v, changes in zip(values, is_state, strict=True)))
        found = model.partition(weights)
        left = {node: why for node, why in found.left.items() if name_of(node) not in (*UPDATES, "copy_")}
        self.note(replace(found, left=left), interpreter.env)
        if model.ranges:
            extents = (formula_of(extent) for each in model.inputs for extent in example_of(each).shape)
            self.ranges = {bounds_of(each, model.ranges) for each in extents}
        else:
            self.shapes.add(activation_shapes([model.values[each] for each in model.inputs], ()))

    def note(self, found: Partition, values: Values) -> None:
        self.constants.update(found.scope.constants)
        for subgraph in found.subgraphs:
            self.uses.setdefault(subgraph.dag.structural_hash, Use(subgraph, values)).count += 1
        for node, reason in found.left.items():
            self.left[str(node.target), reason].append((node, values))
