"""Chat with SmolLM2-135M-Instruct as one native kernel: `python -m experiments.chat`.

It needs the [models] extra. The first run compiles the model and saves it, and later runs only load it.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer, TextStreamer

import ray_msched as ms
from experiments.models.catalogue import CONTEXT, LONGEST_CALL, SMOLLM, smollm


def reply(kernel: ms.Kernel, tokens: list[int], known: int, last: int) -> Iterator[int]:
    """Greedy tokens, up to `last`. The kernel's cache has the first `known` of `tokens` already."""
    while len(tokens) < CONTEXT:
        for start in range(known, len(tokens), LONGEST_CALL):
            part = tokens[start : start + LONGEST_CALL]
            logits = kernel(np.array([part]), np.arange(start, start + len(part)))
        known, token = len(tokens), int(logits.argmax())
        if token == last:
            return
        tokens.append(token)
        yield token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", choices=("bfloat16", "int8", "int4"), default="bfloat16")
    parser.add_argument("--seconds", type=float, default=0, help="to tune for, before compiling again")
    parser.add_argument("--db", default="smollm.db")
    options = parser.parse_args()
    saved = Path(f"smollm-{options.weights}.kernel")
    if options.seconds or not saved.exists():
        model, inputs, shapes = smollm()
        how = {"db": options.db, "dynamic_shapes": shapes, "tolerance": 1e-4, "weights": options.weights}
        if options.seconds:
            ms.tune_model(model, inputs, seconds=options.seconds, **how)
        ms.compile_model(model, inputs, **how).save(saved)
    kernel, tokenizer = ms.load_kernel(saved), AutoTokenizer.from_pretrained(SMOLLM)
    messages, cached = [], []
    print("> ", end="", flush=True)
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        if len(tokens) >= CONTEXT:
            sys.exit(f"The conversation is longer than the cache's {CONTEXT} tokens. Start a new one.")
        pairs = enumerate(zip(cached[:-1], tokens[:-1], strict=False))
        known = next((place for place, (old, new) in pairs if old != new), max(len(cached) - 1, 0))
        streamer, asked = TextStreamer(tokenizer), len(tokens)
        for token in reply(kernel, tokens, min(known, asked - 1), tokenizer.eos_token_id):
            streamer.put(np.array([token]))
        streamer.end()
        messages.append({"role": "assistant", "content": tokenizer.decode(tokens[asked:])})
        cached = tokens
        print("> ", end="", flush=True)


if __name__ == "__main__":
    main()
