"""Tuning on Ray. Importing this package does not import ray, whose settings must come first."""

from ray_msched.cluster.connect import IN_PROCESS, connect, runs_on_this_machine
from ray_msched.cluster.local import LocalCluster, local_cluster, local_ray, loopback_settings
from ray_msched.cluster.targets import choose_targets

__all__ = [
    "IN_PROCESS",
    "LocalCluster",
    "choose_targets",
    "connect",
    "local_cluster",
    "local_ray",
    "loopback_settings",
    "runs_on_this_machine",
]
