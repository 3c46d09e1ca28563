"""Layers as functions over tensors. Named workloads, imported models and users' own DAGs all build on them.

Stored records are found by structural hash, so the expressions that these build must never change.
"""

from ray_msched.operators.layers.api import attention, avg_pool, conv, layer_norm, max_pool, softmax

__all__ = ["attention", "avg_pool", "conv", "layer_norm", "max_pool", "softmax"]
