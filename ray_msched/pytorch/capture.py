"""From what torch.compile hands a backend to a functional ATen graph for inference, and its weights."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

# Takes the graph and the positions of the weights among its inputs, and gives what to run in its place.
Rewrite = Callable[[GraphModule, Collection[int]], Callable[..., Any]]


def compiled(
    module: GraphModule,
    inputs: Sequence[Any],
    rewrite: Rewrite,
    on_gradients: Callable[[], None] = lambda: None,
) -> Callable[..., Any]:
    """Where gradients are needed, PyTorch runs both passes."""

    def for_inference(graph: GraphModule, _: Sequence[Any]) -> Any:
        metadata = TracingContext.get().fw_metadata
        # State that the graph itself updates would have to be packed at every call.
        weights = metadata and {
            place for place in metadata.static_input_indices if not metadata.input_info[place].mutates_data
        }
        return make_boxed_func(rewrite(graph, weights or set()))

    def for_training(graph: GraphModule, _: Sequence[Any]) -> Any:
        on_gradients()
        return make_boxed_func(graph)

    backend = aot_autograd(
        inference_compiler=for_inference,
        fw_compiler=for_training,
        bw_compiler=lambda g, _: make_boxed_func(g),
    )
    return backend(module, inputs)


def weight_nodes(module: GraphModule, positions: Collection[int]) -> list[Node]:
    return [
        node for place, node in enumerate(module.graph.find_nodes(op="placeholder")) if place in positions
    ]


def activation_shapes(values: Sequence[Any], weights: Collection[int]) -> str:
    """Names the shapes that a graph is called with, in whatever order it takes them."""
    tensors = (
        each for place, each in enumerate(values) if place not in weights and isinstance(each, torch.Tensor)
    )
    return str(sorted(tuple(each.shape) for each in tensors))
