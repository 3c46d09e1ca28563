"""llama.cpp as a peer. It needs its source, with `llama-bench` built in `build` with -DGGML_NATIVE=ON."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

from experiments.models.catalogue import SMOLLM
from experiments.models.worker import THREADS

TYPES = {"bfloat16": "bf16", "int8": "q8_0"}


def converted(source: Path, weights: str, folder: Path) -> Path:
    path = folder / f"smollm-{TYPES[weights]}.gguf"
    if not path.exists():
        files = [
            hf_hub_download(SMOLLM, f"{name}.json") for name in ("config", "tokenizer", "tokenizer_config")
        ]
        options = [Path(files[0]).parent, "--outfile", path, "--outtype", TYPES[weights]]
        subprocess.run(
            [sys.executable, source / "convert_hf_to_gguf.py", *options], check=True, capture_output=True
        )
    return path


def seconds(source: Path, model: Path, prompt: int, decoded: int) -> float:
    """With flash attention or without, whichever is faster."""
    options = f"-p {prompt} -n {decoded} -t {THREADS} -r 3 -fa 0,1 -o json".split()
    report = subprocess.run(
        [source / "build/bin/llama-bench", "-m", model, *options], check=True, capture_output=True
    )
    return min(statistics.median(each["samples_ns"]) for each in json.loads(report.stdout)) / 1e9
