"""Probing a stored description of a machine in place of this one."""

from dataclasses import asdict

from ray_msched.target import probe
from tests.released.folders import read_json


def processor(machine, scratch):
    """`machine` has an architecture, and either macOS's `sysctl` output or Linux's `files` by path."""
    if "sysctl" in machine:
        return probe.read_macos(machine["architecture"], machine["sysctl"])
    for name, text in machine["files"].items():
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).write_text(text)
    return probe.read_linux(machine["architecture"], scratch)


def targets(path, scratch):
    found = {}
    for name, machine in read_json(path).items():
        target = processor(machine, scratch / name).target(set(range(machine["cpus"])), machine["cpus"])
        found[name] = {"key": target.key, **asdict(target)}
    return found
