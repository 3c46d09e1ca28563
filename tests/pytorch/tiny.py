"""Tiny models with random weights, of the kinds that people compile."""

import torch
import torch.nn.functional as F
from torch import nn


class Decoder(nn.Module):
    """Like Llama: RMS norm, rotary positions, grouped-query attention, a cache and a tied embedding."""

    def __init__(self, width=64, context=12):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(70, width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 2 * width, bias=False), nn.Linear(width, width, bias=False)
        self.keys, self.values = (nn.Buffer(torch.zeros(1, 2, context, width // 4)) for _ in range(2))
        self.length, self.speeds = nn.Buffer(torch.tensor(0)), nn.Buffer(torch.rand(width // 8))

    def forward(self, tokens):
        positions = torch.arange(tokens.shape[1]) + self.length
        x, angles = self.embedding(tokens) / 4, (positions[:, None] * self.speeds).repeat(1, 2)
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (8, -1)).transpose(1, 2).split([4, 2, 2], 1)

        def rotated(heads):
            low, high = heads.chunk(2, -1)
            return (heads * angles.cos() + torch.cat([-high, low], -1) * angles.sin()).to(heads.dtype)

        self.keys.index_copy_(2, positions, rotated(k))
        self.values[:, :, positions] = v
        self.length.add_(tokens.shape[1])
        mask = torch.arange(self.keys.shape[2]) <= positions[:, None]
        seen = F.scaled_dot_product_attention(rotated(q), self.keys, self.values, mask, enable_gqa=True)
        return F.linear(x + self.out(seen.transpose(1, 2).flatten(2)), self.embedding.weight)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU())
        self.up = nn.Sequential(nn.MaxPool2d(2, ceil_mode=True), nn.ConvTranspose2d(8, 4, 3, 2, 1))
        self.head = nn.Sequential(nn.Conv2d(12, 2, 1), nn.Upsample(scale_factor=2, mode="bilinear"))

    def forward(self, x):
        skip = self.down(x)
        return self.head(torch.cat([skip, self.up(skip)], 1)), skip.mean((2, 3))


class MobileBlock(nn.Module):
    """MobileNetV3's, with squeeze and excitation."""

    def __init__(self):
        super().__init__()
        depthwise = nn.Conv2d(8, 8, 5, 2, 2, groups=8)
        self.body = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.Hardswish(), depthwise)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())

    def forward(self, x):
        x = self.body(x)
        return (x * self.gate(x)).flatten(1)


class Encoder(nn.Module):
    """Like ViT's and Whisper's: patches, a class token and torch's own transformer layer."""

    def __init__(self):
        super().__init__()
        self.patches, self.first = nn.Conv2d(3, 8, 3, 3), nn.Parameter(torch.randn(1, 1, 8))
        self.layer = nn.TransformerEncoderLayer(
            8, 2, 16, activation="gelu", batch_first=True, norm_first=True
        )

    def forward(self, x):
        return self.layer(torch.cat([self.first, self.patches(x).flatten(2).mT], 1))[:, 0]
