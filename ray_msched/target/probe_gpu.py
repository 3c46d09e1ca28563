"""Finding this machine's GPUs. A child process asks the driver, since asking changes a process for good."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from ray_msched.errors import Error
from ray_msched.target import driver
from ray_msched.target.target import GpuTarget, Target

_PROBE_SECONDS = 60


@dataclass(frozen=True)
class Gpu:
    uuid: str
    """As CUDA_VISIBLE_DEVICES takes it."""
    target: Target
    ordinal: int = 0
    """Its place among the GPUs that the process can see, usable or not."""


def probe_gpus() -> tuple[Gpu, ...]:
    """The GPUs that this process may use, in CUDA's order. With none, raises Error to say what is lacking."""
    driver.api()
    found = _ask_child(os.environ.get("CUDA_VISIBLE_DEVICES"))
    if isinstance(found, str):
        raise Error(f"This machine has no GPU to use: {found} Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    return found


def usable_gpus() -> tuple[Gpu, ...]:
    try:
        return probe_gpus()
    except Error:
        return ()


@functools.cache
def _ask_child(_visible: str | None) -> tuple[Gpu, ...] | str:
    command = [sys.executable, "-P", "-c", f"from {__name__} import main; main()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"the driver gave no answer in {_PROBE_SECONDS} s."
    if done.returncode:
        return done.stderr.strip().rpartition("\n")[2]
    gpus = tuple(
        Gpu(uuid, Target.from_json(target), number) for uuid, target, number in json.loads(done.stdout)
    )
    return gpus or "the driver lists none."


def _described(device: Any) -> tuple[str, dict[str, Any]]:
    name = driver.call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
    digits = bytes(driver.call("cuDeviceGetUuid", device).bytes).hex()
    target = GpuTarget(
        isa=driver.architecture_of(device),
        model=name,
        l2_bytes=driver.attribute(device, "L2_CACHE_SIZE"),
        multiprocessors=driver.attribute(device, "MULTIPROCESSOR_COUNT"),
        shared_bytes=driver.attribute(device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        resident_threads=driver.attribute(device, "MAX_THREADS_PER_MULTIPROCESSOR"),
    )
    prefix = "MIG" if " MIG " in name else "GPU"
    uuid = "-".join((prefix, digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]))
    return uuid, target.as_json()


def _require_recent_driver() -> None:
    found, needed = driver.call("cuDriverGetVersion"), driver.api().CUDA_VERSION // 1000
    if found // 1000 < needed:
        raise Error(
            f"its driver supports CUDA {found // 1000}.{found % 1000 // 10}, and kernels are compiled by "
            f"CUDA {needed}. Upgrade the driver, or install the cuda-bindings and NVRTC of its release."
        )


def _usable() -> list[tuple[str, dict[str, Any], int]]:
    usable, refusals = [], []
    for number in range(driver.call("cuDeviceGetCount")):
        try:
            usable.append((*_described(driver.call("cuDeviceGet", number)), number))
        except Error as error:  # one old card must not hide the others
            refusals.append(error)
    if refusals and not usable:
        raise refusals[0]
    return usable


def main() -> None:
    try:
        _require_recent_driver()
        driver.call("cuInit", 0)
        print(json.dumps(_usable()))
    except Error as error:
        sys.exit(str(error))
