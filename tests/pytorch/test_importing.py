"""ATen graphs as expressions. Each subgraph is held to PyTorch through the reference evaluator."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.pytorch.evaluated import Backend


def partitioned(model, *inputs):
    """It also checks the results."""
    backend = Backend()
    torch.compiler.reset()
    with torch.no_grad():
        ours = torch.compile(model, backend=backend, fullgraph=True)(*inputs)
        torch.testing.assert_close(
            ours, model(*inputs), atol=2e-5, rtol=1e-4, equal_nan=True, check_stride=True
        )
    return backend.partitions[0]


def imported(model, *inputs):
    """The subgraphs' operators, and the reasons for what is left."""
    found = partitioned(model, *inputs)
    return [each.dag.name.partition("(")[0] for each in found.subgraphs], list(found.left.values())


def with_statistics(model):
    for each in model.modules():
        if isinstance(each, nn.BatchNorm2d):
            for values in (each.running_mean, each.running_var, *each.parameters()):
                values.data.uniform_(0.5, 1.5)
    return model.eval()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.main = nn.Sequential(nn.Conv2d(4, 6, 3, 2, 1, bias=False), nn.BatchNorm2d(6))
        self.side = nn.Sequential(nn.Conv2d(4, 6, 1, 2), nn.BatchNorm2d(6, affine=False))

    def forward(self, x):
        y = self.main(x)
        y += self.side(x)
        return y.relu_()


def test_a_residual_network_folds_its_norms_and_fuses_its_sums():
    head = [nn.MaxPool2d(3, 2, 1), nn.BatchNorm2d(6), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 5)]
    names, left = imported(with_statistics(nn.Sequential(Residual(), *head)), torch.randn(2, 4, 9, 11))
    folded = "convolution+batch_norm"
    assert (names, left) == ([f"{folded}+add+relu", folded, "max_pool2d+batch_norm", "mean", "addmm"], [])


def test_a_shortcut_is_read_as_it_will_be_laid_out():
    total, shortcut = partitioned(with_statistics(Residual()), torch.randn(1, 4, 9, 11)).subgraphs
    assert total.operands[-1].order == shortcut.order == (0, 2, 3, 1)


def test_convolutions_and_pooling_of_other_forms():
    layers = nn.ModuleList(
        [
            nn.Conv2d(4, 6, (1, 3), padding=(0, 2), dilation=2, groups=2),
            nn.Conv2d(4, 4, 3, groups=4),
            nn.Conv2d(4, 8, 3, padding=1, groups=4),
            nn.AvgPool2d(3, 2, 1),
            nn.AdaptiveAvgPool2d((3, 2)),
            nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 5, 3)),
            nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv3d(2, 3, 2), nn.Flatten()),
        ]
    )
    names, left = imported(lambda x: [layer(x) for layer in layers], torch.randn(1, 4, 6, 8))
    assert (len(names), left) == (len(layers), [])


def test_a_transformer_layer_with_every_kind_of_mask():
    project, norm = nn.Linear(8, 24), nn.LayerNorm(8)

    def layer(x, mask):
        q, k, v = project(x).view(2, 5, 3, 2, 4).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, mask) + F.scaled_dot_product_attention(
            q, k, v, is_causal=True
        )
        by_hand = (q @ k.transpose(2, 3) / 2).softmax(-1) @ v
        return F.gelu(norm(x + (mixed + by_hand).transpose(1, 2).reshape(2, 5, 8)), approximate="tanh")

    mask = torch.zeros(2, 1, 5, 5)
    mask[0, 0, 1], mask[1, 0, :, 3] = -torch.inf, -torch.inf
    names, left = imported(layer, torch.randn(2, 5, 8), mask)
    assert not left and {"attention", "bmm+div", "softmax", "layer_norm+gelu"} <= set(names)


def test_elementwise_operations_and_reductions_keep_nan_and_infinity():
    unary = [
        F.relu,
        F.silu,
        F.gelu,
        F.hardswish,
        F.hardsigmoid,
        F.relu6,
        F.leaky_relu,
        torch.sigmoid,
        torch.rsqrt,
    ]
    unary += [torch.tanh, torch.exp, torch.log, torch.erf, torch.abs, torch.neg, torch.reciprocal]

    def everything(x, row):
        results = [f(x) for f in unary] + [
            2 - x,
            x.sub(row, alpha=3),
            x / row,
            x**0.5,
            x**3,
            x.clamp(max=row),
        ]
        return [
            *results,
            x.sum(),
            x.mean(0),
            x.amax(-1, keepdim=True),
            x.t().softmax(0),
            x.maximum(row).t() * 2,
        ]

    x = torch.randn(3, 4)
    x[0, :3] = torch.tensor([torch.nan, torch.inf, 0.0])
    with torch.backends.mkldnn.flags(False, allow_tf32=None):  # on AVX-512, its gelu of infinity is NaN
        assert imported(everything, x, torch.randn(4))[1] == []


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.lgamma() + 1, "this operator is not imported"),
        (lambda x: x.cfloat().exp(), "torch.complex64 is not imported"),
        (lambda x: F.max_pool2d(x, 2).as_strided((4,), (3,), 1).sort()[0], "this operator is not imported"),
    ],
)
def test_what_is_not_imported_stays_with_pytorch(function, reason):
    assert reason in imported(function, torch.randn(1, 3, 4, 6))[1]


def test_a_value_that_is_read_outside_ends_its_subgraph():
    def both(x, w):
        y = x @ w
        return y.relu() * y, y.t()

    assert imported(both, torch.randn(3, 4), torch.randn(4, 5))[0] == ["mm", "relu+mul"]
