"""The layers as functions that users compose, held to PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ray_msched as ms
from ray_msched.ir.reference import evaluate


def on_image(function):
    return lambda x, *rest: function(x.permute(0, 3, 1, 2), *rest).permute(0, 2, 3, 1)


@pytest.mark.parametrize(
    ("shapes", "ours", "theirs"),
    [
        ([(3, 4, 5)], lambda x: ms.softmax(x, axis=1), lambda x: x.softmax(1)),
        (
            [(3, 4, 5), (4, 5)],
            lambda x, s: ms.layer_norm(x, s, axis=(1, 2)),
            lambda x, s: F.layer_norm(x, (4, 5), s),
        ),
        ([(2, 3, 4), (1, 5, 4), (1, 5, 6), (3, 5)], ms.attention, F.scaled_dot_product_attention),
        (
            [(1, 7, 8, 4), (3, 2, 2, 6)],
            lambda x, w: ms.conv(x, w, stride=(2, 1), padding=1, groups=2),
            on_image(lambda x, w: F.conv2d(x, w.permute(3, 2, 0, 1), None, (2, 1), 1, 1, 2)),
        ),
        (
            [(1, 7, 8, 2)],
            lambda x: ms.max_pool(x, 3, padding=1),
            on_image(lambda x: F.max_pool2d(x, 3, None, 1)),
        ),
        (
            [(1, 7, 8, 2)],
            lambda x: ms.softmax(ms.avg_pool(x, 2)),
            on_image(lambda x: F.avg_pool2d(x, 2).softmax(1)),
        ),
    ],
)
def test_it_agrees_with_pytorch(shapes, ours, theirs):
    inputs, values = list(map(ms.placeholder, shapes)), list(map(torch.randn, shapes))
    (result,) = evaluate(ms.ComputeDAG(inputs, [ours(*inputs)]), [each.numpy() for each in values])
    np.testing.assert_allclose(result, theirs(*values), atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda x: ms.softmax(x, axis=2), "has 2 axes"),
        (lambda x: ms.softmax(np.ones(3)), "a whole tensor"),
        (lambda x: ms.layer_norm(x, x), r"Give it the shape \(4,\)"),
        (lambda x: ms.attention(x, x, ms.placeholder((5, 4))), "cannot combine"),
        (lambda x: ms.max_pool(x, 2), "too few axes"),
    ],
)
def test_a_mistake_is_named(mistake, words):
    with pytest.raises(ms.Error, match=words):
        mistake(ms.placeholder((3, 4)))
