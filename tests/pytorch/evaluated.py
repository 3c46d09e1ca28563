"""The backend with the reference evaluator in the place of kernels: all subgraphs run, and none compiles."""

import math

import numpy as np
import torch

from ray_msched.ir.dtypes import numpy_dtype
from ray_msched.ir.reference import expect
from ray_msched.pytorch.calling import symbol_inputs, with_kernels
from ray_msched.pytorch.capture import compiled, weight_nodes
from ray_msched.pytorch.partition import partition
from ray_msched.pytorch.plan import Call, ReadSymbol


class Backend:
    """It gives every symbolic size the range `sizes`."""

    def __init__(self, sizes=(1, 64)):
        self.partitions, self.stretches, self.packings, self.calls, self.sizes = [], [], 0, 0, sizes

    def __call__(self, module, inputs):
        return compiled(module, inputs, self.rewrite)

    def rewrite(self, module, weights):
        ranges = dict.fromkeys(symbol_inputs(module.graph), self.sizes)
        self.partitions.append(found := partition(module.graph, weight_nodes(module, weights), ranges=ranges))
        return with_kernels(module, found.subgraphs, found.scope, self.link)

    def link(self, stretch):
        self.stretches.append(stretch)
        plan = stretch.plan

        def pack(value_of):
            weights = {m: value_of(m.operand).reshape(-1).view(np.uint8) for m in plan.memories("weight")}
            self.packings += bool(weights)

            def run(inputs, outputs):
                self.calls += 1
                given = zip(plan.inputs + plan.outputs, inputs + outputs, strict=True)
                _interpret(plan, weights | {memory: _memory_of(tensor) for memory, tensor in given})

            return run

        return pack


def _memory_of(tensor):
    """A kernel sees only addresses."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


def _interpret(plan, blocks):
    blocks, symbols = blocks | {m: np.full(m.bytes, 255, np.uint8) for m in plan.memories("temporary")}, {}

    def array(at, shape, dtype):
        return blocks[at.memory][at.offset :][: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)

    for step in plan.steps:
        if isinstance(step, ReadSymbol):
            symbols[step.symbol] = int(array(step.source, (), np.dtype("int64")))
            continue
        assert isinstance(step, Call)
        dag = (
            step.dag.at({k: int(v.subs(symbols)) for k, v in step.sizes.items()}) if step.sizes else step.dag
        )
        pairs = zip(step.arguments, (*dag.inputs, *dag.outputs), strict=True)
        *inputs, output = (array(at, each.shape, numpy_dtype(each.dtype)) for at, each in pairs)
        output[...] = expect(dag, inputs)[0].value


def assert_alike(ours, eager, **tolerances):
    """The same values, strides and offsets, and the same results share memory."""
    torch.testing.assert_close(ours, eager, equal_nan=True, **{"atol": 2e-4, "rtol": 2e-4} | tolerances)
    assert _layouts(ours) == _layouts(eager)


def _layouts(results):
    leaves = torch.utils._pytree.tree_leaves(results)
    tensors = [each for each in leaves if isinstance(each, torch.Tensor) and each.layout is torch.strided]
    storages = [id(each.untyped_storage()) for each in tensors]
    return [
        (
            [step for step, size in zip(each.stride(), each.shape, strict=True) if size > 1],
            each.storage_offset(),
            storages.index(own),
        )
        for each, own in zip(tensors, storages, strict=True)
        if each.numel()
    ]
