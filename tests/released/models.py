"""The structural hashes by which the torch.compile backend looks up a model's subgraphs.

A release's records depend on these cases as they are: add new ones, and change none.
"""

import warnings
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F

import ray_msched as ms


class Layers(nn.Module):
    """Unconnected layers in one graph, as each compilation costs a second."""

    def __init__(self):
        super().__init__()
        self.on_images = nn.ModuleList(
            [
                nn.Sequential(
                    nn.Conv2d(4, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
                ),
                nn.Sequential(nn.Conv2d(4, 6, (3, 2), (2, 1), (0, 2), (1, 2), groups=2), nn.Hardswish()),
                nn.Sequential(nn.Conv2d(4, 4, 3, 2, 1, groups=4, bias=False), nn.ReLU6(), nn.Conv2d(4, 5, 1)),
                nn.BatchNorm2d(4),
                nn.MaxPool2d(2, dilation=2),
                nn.AvgPool2d(3, 2, 1),
                nn.AdaptiveAvgPool2d((2, 5)),
                nn.AdaptiveAvgPool2d(1),
                nn.Softmax(1),
            ]
        )
        self.on_rows = nn.ModuleList(
            [
                nn.Sequential(nn.Linear(8, 5), nn.GELU()),
                nn.Sequential(nn.Linear(8, 7, bias=False), nn.GELU("tanh")),
                nn.Sequential(nn.Conv1d(6, 3, 3, padding=1), nn.SiLU()),
                nn.LayerNorm(8),
                nn.LayerNorm((6, 8), eps=1e-6, elementwise_affine=False),
                nn.LayerNorm(8, bias=False),
                nn.Softmax(-1),
            ]
        )
        self.on_volumes = nn.Conv3d(2, 3, 2, padding=(1, 0, 1))

    def forward(self, image, rows, volume, query, key, value, mask):
        return (
            *(layer(image) for layer in self.on_images),
            *(layer(rows) for layer in self.on_rows),
            self.on_volumes(volume),
            F.scaled_dot_product_attention(query, key, value),
            F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=0.25),
            F.scaled_dot_product_attention(query, key, value, attn_mask=mask),
            query @ key.transpose(2, 3),
            rows * torch.rsqrt(rows.pow(2).mean(-1, keepdim=True) + 1e-6),
            torch.sigmoid(rows.amax(1) - rows.sum(1)),
        )


def subgraph_hashes(absent_db):
    """The name of each DAG that the backend hashes, by its hash."""
    shapes = [(2, 4, 8, 10), (2, 6, 8), (1, 2, 3, 4, 5), (1, 2, 5, 4), (1, 2, 6, 4), (1, 2, 6, 4), (5, 6)]
    seen, original = {}, vars(ms.ComputeDAG)["structural_hash"]

    def noting(dag):
        seen[found := original.__get__(dag)] = dag.name
        return found

    with torch.random.fork_rng(devices=[]):
        model = torch.compile(Layers().eval(), backend="ray_msched", dynamic=False, options={"db": absent_db})
    with (
        mock.patch.object(ms.ComputeDAG, "structural_hash", property(noting)),
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),  # that the database has no kernels
    ):
        model(*map(torch.ones, shapes))
    return seen
