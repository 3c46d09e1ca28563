"""Imported by each worker of a trimmed Ray as it starts, and by nothing else."""

from ray.util import serialization_addons

from ray_msched.cluster import lean, probe, remote  # noqa: F401 (loaded before the first task needs it)

serialization_addons.apply = lean.nothing
