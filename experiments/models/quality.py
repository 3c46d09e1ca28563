"""What smaller weights cost in quality: `python -m experiments.models.quality`.

The text is the reference manual's topics that come with Python, in `pydoc_data`.
"""

from __future__ import annotations

from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

import ray_msched as ms
from experiments.models import catalogue
from experiments.models.catalogue import CONTEXT, LONGEST_CALL

TEXTS = [" ".join(topics[name].split()) for name in sorted(topics)]
WEIGHTS = (None, "bfloat16", "int8", "int4")
_PASSAGES, _GREEDY_TOKENS = 8, 64


def perplexities() -> None:
    model, inputs, shapes = catalogue.smollm(logits_to_keep=0)
    tokenizer = AutoTokenizer.from_pretrained(catalogue.SMOLLM)
    passages = [each for text in TEXTS if len(each := tokenizer.encode(text)) > CONTEXT][:_PASSAGES]

    def eager(tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return model(input_ids=tokens, cache_position=positions)

    for weights in ("eager", *WEIGHTS):
        run = eager if weights == "eager" else ms.compile_model(model, inputs, None, shapes, 1e-4, weights)
        losses = []
        for tokens in (torch.tensor(each[: CONTEXT + 1]) for each in passages):
            for part in torch.arange(CONTEXT).split(LONGEST_CALL):
                logits = run(tokens[None, part], part)[0]
                losses.append(torch.nn.functional.cross_entropy(logits, tokens[part + 1]))
        greedy = passages[0][:16]
        for length in range(16, 16 + _GREEDY_TOKENS):
            part = torch.arange(0 if length == 16 else length - 1, length)
            greedy.append(int(run(torch.tensor(greedy)[None, part], part)[0, -1].argmax()))
        if weights == "eager":
            expected = greedy
        same = (
            next((n for n, (a, b) in enumerate(zip(greedy, expected, strict=True)) if a != b), len(greedy))
            - 16
        )
        perplexity = torch.stack(losses).mean().exp()
        print(f"SmolLM2, {weights}: perplexity {perplexity:.3f}; the first {same} greedy tokens are eager's")


def similarities() -> None:
    model, inputs, shapes = catalogue.minilm()
    tokenizer = AutoTokenizer.from_pretrained(catalogue.MINILM)
    passages = [
        tokenizer.encode(text, truncation=True, max_length=256, return_tensors="pt") for text in TEXTS
    ]
    expected = torch.cat([model(each).mean(1) for each in passages])
    for weights in WEIGHTS:
        kernel = ms.compile_model(model, inputs, None, shapes, 1e-4, weights)
        cosines = torch.cosine_similarity(torch.cat([kernel(each).mean(1) for each in passages]), expected)
        print(f"MiniLM, {weights}: cosine with eager's {cosines.mean():.5f}, at least {cosines.min():.5f}")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    similarities()
    perplexities()
