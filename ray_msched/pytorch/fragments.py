"""Parts of a graph, run by PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

from ray_msched.pytorch.importer import Operand
from ray_msched.runtime.call.arguments import tensor_to_array


def behind(outputs: Sequence[Node], inputs: Collection[Node] = ()) -> list[Node]:
    """Those nodes and all that they follow from, as far back as `inputs`, in the graph's order."""
    found, pending = set[Node](), list(outputs)
    while pending:
        if (node := pending.pop()) not in found and node not in inputs:
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


def extracted(outputs: Sequence[Node], inputs: Sequence[Node]) -> GraphModule:
    """The part of a graph that leads from those inputs to those outputs, as a module that gives a tuple."""
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in behind(outputs, set(inputs)):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return GraphModule((outputs and outputs[0].graph.owning_module) or torch.nn.Module(), graph)


def operand_array(operand: Operand, weights: Mapping[Node, Any]) -> np.ndarray:
    """The contents of a constant operand."""
    used = [node for node in behind(operand.nodes) if node.op == "placeholder"]
    values = extracted(operand.nodes, used)(*(weights[node] for node in used))
    return tensor_to_array(operand.value(*values), "A weight")


def functional_graph(function: Callable[..., Any], *examples: Any) -> GraphModule:
    """Traced on fake tensors to ATen operators that change nothing, and then a `copy_` to each changed input.

    torch.func.functionalize would fix symbolic sizes at their examples.
    """

    def run(*values: Any) -> Any:
        below = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
        with torch._C._ExcludeDispatchKeyGuard(below), FunctionalTensorMode():
            wrapped = tree_map_only(torch.Tensor, FunctionalTensor.to_functional, values)
            results, after = tree_map_only(FunctionalTensor, _unwrapped, (function(*wrapped), wrapped))
        for before, now in zip(values, after, strict=True):
            if now is not before:
                before.copy_(now)
        return results

    with torch.no_grad(), detect_fake_mode(examples) or nullcontext(), enable_python_dispatcher():
        return make_fx(run)(*examples)


def _unwrapped(tensor: FunctionalTensor) -> torch.Tensor:
    torch._sync(tensor)
    return torch._from_functional_tensor(tensor.elem)
