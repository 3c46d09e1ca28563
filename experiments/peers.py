"""Each named workload in PyTorch, at its best, to compare results and times with.

What can be done once is done beforehand: images are viewed as channels-last, weights are put in PyTorch's
layout, batch-norm is folded into them, and a matrix product writes into a buffer that it keeps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ray_msched.operators import parse_spec

Peer = Callable[[], Tensor]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu_,
    "gelu": F.gelu,
    "silu": lambda x: F.silu(x, inplace=True),
    "sigmoid": torch.sigmoid_,
    "tanh": torch.tanh_,
}


def torch_peer(spec: str, inputs: Sequence[np.ndarray | Tensor]) -> Peer:
    """A call that computes the workload on these inputs, and returns it in the shape of our output."""
    name, parameters = parse_spec(spec)
    return PEERS[name](*map(as_torch, inputs), **parameters)


def as_torch(array: np.ndarray | Tensor) -> Tensor:
    if isinstance(array, Tensor):
        return array
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def matmul(a: Tensor, b: Tensor, /, **_: Any) -> Peer:
    multiply = torch.mm if a.ndim == 2 else torch.bmm
    out = multiply(a, b)
    return lambda: multiply(a, b, out=out)


def dense(x: Tensor, weight: Tensor, offsets: Tensor | None = None, /, *, activation: str, **_: Any) -> Peer:
    activate = ACTIVATIONS[activation]
    return lambda: activate(F.linear(x, weight, offsets))


def transpose_batch_matmul(q: Tensor, v: Tensor, /, **_: Any) -> Peer:
    left, right = q.permute(0, 2, 1, 3), v.permute(0, 2, 3, 1)
    out = left @ right
    return lambda: torch.matmul(left, right, out=out)


def attention(query: Tensor, key: Tensor, value: Tensor, /, *, causal: bool, **_: Any) -> Peer:
    return lambda: F.scaled_dot_product_attention(query, key, value, is_causal=causal)


def channels_last(weight: Tensor) -> Tensor:
    return weight.contiguous(
        memory_format=torch.channels_last if weight.ndim == 4 else torch.channels_last_3d
    )


def convolution(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    /,
    *,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    activation: str = "none",
    **_: Any,
) -> Peer:
    convolve, activate = F.conv2d if x.ndim == 4 else F.conv3d, ACTIVATIONS[activation]
    image, filters = x.movedim(-1, 1), channels_last(weight.movedim((-1, -2), (0, 1)))
    return lambda: activate(convolve(image, filters, offsets, stride, padding, dilation, groups)).movedim(
        1, -1
    )


def conv1d(
    x: Tensor, weight: Tensor, /, *, stride: int, padding: int, dilation: int, groups: int, **_: Any
) -> Peer:
    """As an image one row high, because F.conv1d has no channels-last form."""
    rows = convolution(
        x[:, None],
        weight[None],
        stride=(1, stride),
        padding=(0, padding),
        dilation=(1, dilation),
        groups=groups,
    )
    return lambda: rows().squeeze(1)


def depthwise_conv2d(x: Tensor, weight: Tensor, /, **parameters: Any) -> Peer:
    grouped = weight.permute(1, 2, 3, 0).flatten(2)[:, :, None]
    return convolution(x, grouped, groups=x.shape[-1], **parameters)


def conv2d_bn_relu(
    x: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, scale: Tensor, /, **parameters: Any
) -> Peer:
    return convolution(x, weight * scale, bias * scale + offset, activation="relu", **parameters)


def conv2d_transpose(x: Tensor, weight: Tensor, /, *, stride: int, padding: int, **_: Any) -> Peer:
    image, filters = x.movedim(-1, 1), channels_last(weight.permute(2, 3, 0, 1))
    return lambda: F.conv_transpose2d(image, filters, None, stride, padding).movedim(1, -1)


def pooling(pool: Callable[..., Tensor]) -> Callable[..., Peer]:
    def peer(x: Tensor, /, *, kernel: int, stride: int, padding: int, **_: Any) -> Peer:
        image = x.movedim(-1, 1)
        return lambda: pool(image, kernel, stride, padding).movedim(1, -1)

    return peer


def norm(x: Tensor, /, **_: Any) -> Peer:
    rows = x.flatten(1)
    return lambda: torch.linalg.vector_norm(rows, dim=1)


def softmax(x: Tensor, /, **_: Any) -> Peer:
    return lambda: torch.softmax(x, -1)


def layer_norm(x: Tensor, scale: Tensor, offset: Tensor, /, *, n: int, eps: float, **_: Any) -> Peer:
    return lambda: F.layer_norm(x, (n,), scale, offset, eps)


def rms_norm(x: Tensor, scale: Tensor, /, *, n: int, eps: float, **_: Any) -> Peer:
    return lambda: F.rms_norm(x, (n,), scale, eps)


PEERS: dict[str, Callable[..., Peer]] = {
    "matmul": matmul,
    "batch_matmul": matmul,
    "dense": dense,
    "transpose_batch_matmul": transpose_batch_matmul,
    "attention": attention,
    "conv1d": conv1d,
    "conv2d": convolution,
    "conv3d": convolution,
    "depthwise_conv2d": depthwise_conv2d,
    "conv2d_transpose": conv2d_transpose,
    "conv2d_bn_relu": conv2d_bn_relu,
    "max_pool2d": pooling(F.max_pool2d),
    "avg_pool2d": pooling(F.avg_pool2d),
    "norm": norm,
    "softmax": softmax,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
}
