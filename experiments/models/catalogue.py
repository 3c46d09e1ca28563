"""The models, each as `compile_model` takes it."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import transformers
from torch.export import Dim
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CONTEXT, LONGEST_CALL = 1024, 128  # in tokens; a longer prompt is given in parts


class Example(NamedTuple):
    model: torch.nn.Module
    inputs: Any
    dynamic_shapes: Any = None


class Output(torch.nn.Module):
    """One of a transformers model's results."""

    def __init__(self, model: torch.nn.Module, name: str = "last_hidden_state") -> None:
        super().__init__()
        self.model, self.name = model, name
        self.eval()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[self.name]


def resnet50() -> Example:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return Example(Output(model, "logits"), (torch.randn(1, 3, 224, 224),))


def minilm() -> Example:
    model, tokens = transformers.AutoModel.from_pretrained(MINILM), torch.randint(1000, 9000, (1, 40))
    return Example(Output(model), (tokens,), ({1: Dim("tokens", min=1, max=256)},))


def smollm(logits_to_keep: int = 1) -> Example:
    """Takes tokens and their positions, keeps its key-value cache, and gives the last token's logits."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    model.generation_config = transformers.GenerationConfig(use_cache=True, cache_implementation="static")
    model.forward = functools.partial(model.forward, logits_to_keep=logits_to_keep)
    tokens = Dim("tokens", min=1, max=LONGEST_CALL)
    return Example(
        TorchExportableModuleWithStaticCache(model, 1, CONTEXT).eval(),
        {"input_ids": torch.randint(1000, 9000, (1, 16)), "cache_position": torch.arange(16)},
        {"input_ids": {1: tokens}, "cache_position": {0: tokens}},
    )
