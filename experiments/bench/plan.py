"""What one run of the benchmark does, and where it keeps its results."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from experiments.spellings import SAME_AS
from ray_msched.operators import SUITE
from ray_msched.target import Target, probe_cpu

REPOSITORY = Path(__file__).parents[2]
MATMULS = ("matmul:m=512,n=512,k=512", "matmul:m=1024,n=1024,k=1024", "matmul:m=509,n=521,k=523")
DEFAULT_CASES = (*SUITE, *MATMULS)
# The twelve operators again, at shapes that neither the suite nor the pretrained model has.
OTHER_CASES = (
    "conv1d:w=300,ci=72,co=112,kernel=3,stride=1,padding=1",
    "conv3d:d=8,h=48,w=48,ci=3,co=32,kernel=5,stride=2,padding=2",
    "depthwise_conv2d:h=64,w=64,c=64",
    "conv2d:h=140,w=140,ci=3,co=48,kernel=5,stride=2,padding=2,dilation=2",
    "batch_matmul:batch=4,m=112,n=80,k=96",
    "conv2d:h=44,w=44,ci=48,co=96,stride=2,groups=2",
    *(f"experiments/spellings.py:{name}" for name in SAME_AS),
)
PARTS_OF_TVMS_TIME = {"tenth": 10, "twentieth": 20}
CONTESTANTS = ("tuned", "untuned", "torch", "numpy", "tvm", *PARTS_OF_TVMS_TIME, "equal")


@dataclass(frozen=True)
class Plan:
    contestants: tuple[str, ...]
    seeds: int
    trials: int
    seconds: float | None
    rounds: int
    tvm_trials: int
    tvm_python: str
    results: Path
    label: str
    target: Target = field(default_factory=probe_cpu)
    earlier: Path | None = None
    """A checkout of another version of ray-msched, to tune with as well."""

    @property
    def machine(self) -> Path:
        return self.results / slug(self.target.name)

    @property
    def folder(self) -> Path:
        return self.machine / slug(self.label)

    def environment(self, checkout: Path = REPOSITORY) -> dict[str, str]:
        """Every contestant gets the same threads, and none a hobbled library."""
        hobbles = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")
        pools = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TVM_NUM_THREADS")
        kept = {name: value for name, value in os.environ.items() if name not in hobbles}
        # By default glibc can hand a large output back to the system after each call, and fault it in again.
        kept |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
        return kept | dict.fromkeys(pools, str(self.target.threads)) | {"PYTHONPATH": str(checkout)}


def slug(text: str) -> str:
    return re.sub(r"[^\w.=-]+", "_", text)


def source_digest() -> str:
    """Changes with the tuner, so that resuming never mixes two versions' kernels."""
    digest = hashlib.sha256()
    for package in ("ray_msched", "cost_models"):
        for path in sorted((REPOSITORY / package).rglob("*")):
            if path.suffix in (".py", ".c", ".h", ".safetensors"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:10]
