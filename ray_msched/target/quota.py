"""How many processors this process may keep busy."""

from __future__ import annotations

import math
import os
from pathlib import Path, PurePosixPath

from ray_msched.target.spec import thread_count

ROOT = Path("/")


def read_text(path: Path) -> str:
    """The content of a file of /proc or /sys, or nothing where this system has none."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def available_cpus(root: Path = ROOT) -> int:
    """Logical processors, within the affinity mask, the container's quota and RAY_MSCHED_CORES."""
    limits = [len(allowed_cpus()), _cgroup_quota(root)]
    if cores := os.environ.get("RAY_MSCHED_CORES", "").strip():
        limits.append(thread_count(int(cores) if cores.isdecimal() else cores, "RAY_MSCHED_CORES"))
    # Rounded down: a team that overdraws its quota is stopped for the rest of the period.
    return max(1, int(min(limits)))


def _cgroup_quota(root: Path) -> float:
    """The tightest CPU quota, in processors, on this process's cgroup or any above it."""
    quota = math.inf
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        path = PurePosixPath(group.lstrip("/"))
        for level in (path, *path.parents):
            words = [word for name in files for word in read_text(mount / level / name).split()]
            if len(words) == 2 and words[0].isdecimal():  # no limit reads "max" or "-1"
                quota = min(quota, int(words[0]) / int(words[1]))
    return quota
