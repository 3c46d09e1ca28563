"""A Ray on this machine that talks to loopback only, and stops with its owner."""

from __future__ import annotations

import logging
import os
import secrets
import site
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ray_msched.cluster.caller import environment, handlers_kept, process_kept
from ray_msched.cluster.private import MULTI_NODE, imported_ray, needing, ray_error, require_loopback
from ray_msched.runtime.toolchain.cache import cache_directory
from ray_msched.runtime.toolchain.scratch import SHORT_PARENT, scratch_folder
from ray_msched.target import available_cpus

LOOPBACK_ONLY = {MULTI_NODE: "0"}
NO_OUTWARD_TRAFFIC = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # a head would post one report even with statistics off
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# Without a count of TPUs, Ray may ask a metadata address for one.
_NODE: dict[str, Any] = {"resources": {"TPU": 0}, "object_store_memory": 256 << 20}
# Set for a real cluster, these would take a private Ray to other hosts.
_OTHER_HOSTS = ("RAY_REDIS_ADDRESS", "TPU_DEVICE_PLUGIN_ADDR")
_TOKEN = secrets.token_hex(32)  # one for the process, in case Ray cannot be made to forget it
_QUICK_TO_NOTICE_DEATH = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "250"}


@contextmanager
def loopback_settings() -> Iterator[dict[str, str]]:
    """Prepare this process for a private Ray, and yield the environment in which to start each node."""
    with scratch_folder(SHORT_PARENT) as folder:
        # Without this file in the home folder, the head asks cloud metadata addresses where it is.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        settings = LOOPBACK_ONLY | NO_OUTWARD_TRAFFIC
        settings |= {
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "RAY_AUTH_TOKEN": _TOKEN,
            "RAY_worker_niceness": "0",
            # Workers find what the driver finds, although their home has moved.
            "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_MSCHED_CACHE": str(cache_directory().parent),
        }
        with process_kept(), imported_ray(settings):
            with environment(settings):
                require_loopback()
            yield settings


@contextmanager
def _starting(settings: Mapping[str, str]) -> Iterator[None]:
    try:
        with environment(settings), handlers_kept():
            for name in _OTHER_HOSTS:
                os.environ.pop(name, None)
            yield
    except Exception as error:
        raise ray_error("failed to start", error) from error


@contextmanager
def local_ray(cpus: int | None = None, meanwhile: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Start a one-node Ray with only the processes that tuning needs, and connect to it.

    `meanwhile` is called when this process is about to wait for Ray's, and may start a thread.
    """
    with loopback_settings() as settings:
        import ray

        from ray_msched.cluster import lean

        with lean.starting() as trimmed:
            try:
                with _starting(settings | trimmed):
                    meanwhile()
                    ray.init(
                        address="local",
                        num_cpus=cpus or available_cpus(),
                        include_dashboard=False,
                        logging_level=logging.ERROR,
                        log_to_driver=False,
                        **_NODE,
                    )
                yield
            finally:
                with environment({}):
                    ray.shutdown()


class LocalCluster:
    """Several Ray nodes on this machine, for trying heterogeneous runs and faults. The head has no CPUs."""

    def __init__(self, settings: Mapping[str, str]) -> None:
        with needing("its cluster for tests"):
            from ray.cluster_utils import Cluster

        self._settings = dict(settings)
        self._for_nodes: dict[str, str] = {}
        self._cluster = Cluster()

    @property
    def environment(self) -> dict[str, str]:
        """What another process needs in order to join `address`."""
        return dict(self._settings)

    @property
    def address(self) -> str:
        return self._cluster.address

    def add_node(self, cpus: int = 1, variables: Mapping[str, str] | None = None, gpus: int = 0) -> Any:
        """`variables` may hold RAY_MSCHED_ISA or RAY_MSCHED_CORES, to restrict the node."""
        with _starting(self._settings | self._for_nodes | dict(variables or {})):
            return self._cluster.add_node(num_cpus=cpus, num_gpus=gpus, include_dashboard=False, **_NODE)

    def kill_node(self, node: Any) -> None:
        with environment(self._settings):
            self._cluster.remove_node(node, allow_graceful=False)

    def _connect(self) -> None:
        import ray

        self.add_node(cpus=0)
        with _starting(self._settings):
            ray.init(address=self.address, logging_level=logging.ERROR, log_to_driver=False)

    def _stop(self) -> None:
        import ray

        with environment(self._settings):
            ray.shutdown()
            self._cluster.shutdown()


@contextmanager
def local_cluster() -> Iterator[LocalCluster]:
    """Start a head and connect to it. Add nodes before tuning, or meanwhile."""
    with ExitStack() as stack:
        settings = stack.enter_context(loopback_settings())
        from ray_msched.cluster import lean

        cluster = LocalCluster(settings | _QUICK_TO_NOTICE_DEATH)
        cluster._for_nodes = stack.enter_context(lean.starting())
        stack.callback(cluster._stop)
        cluster._connect()
        yield cluster
