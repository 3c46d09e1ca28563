"""The backend with the reference evaluator in the place of kernels: all subgraphs run, and none compiles."""

import numpy as np
import torch

from ray_msched.ir.reference import expect
from ray_msched.pytorch.calling import with_kernels
from ray_msched.pytorch.capture import compiled, weight_nodes
from ray_msched.pytorch.partition import partition


class Backend:
    def __init__(self):
        self.partitions, self.packings, self.calls = [], 0, 0

    def __call__(self, module, inputs):
        return compiled(module, inputs, self.rewrite)

    def rewrite(self, module, weights):
        self.partitions.append(partition(module.graph, weight_nodes(module, weights)))
        subgraphs = self.partitions[-1].subgraphs
        return with_kernels(module, [(each, _Evaluated(self, each.dag)) for each in subgraphs])


class _Evaluated:
    def __init__(self, backend, dag, constants=()):
        self.backend, self.dag, self.constants = backend, dag, dict(constants)

    def with_constants(self, values):
        self.backend.packings += bool(values)
        return _Evaluated(self.backend, self.dag, {place: each.clone() for place, each in values.items()})

    def _call_on_trust(self, inputs, out):
        """A kernel sees only addresses."""
        self.backend.calls += 1
        given, declared = iter(inputs), self.dag.inputs
        tensors = [self.constants[i] if i in self.constants else next(given) for i in range(len(declared))]
        arrays = [_memory_of(each, like).numpy() for each, like in zip(tensors, declared, strict=True)]
        (expected,) = expect(self.dag, arrays)
        _memory_of(out, self.dag.outputs[0]).copy_(torch.from_numpy(np.array(expected.value)))


def _memory_of(tensor, like):
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(like.shape)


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
