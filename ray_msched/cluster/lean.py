"""Trims a private Ray to its control store, its raylet and its workers.

A stock head also starts five Python processes, for autoscaling, logs, the dashboard, metrics and
runtime environments. Tuning uses none, and on two cores they make the start four times as long. Ray
has no options for leaving them out, so this is the one module that reaches into how it starts.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil
import ray
from ray._private import services, utils
from ray._private.node import Node
from ray.util import serialization_addons

_KNOWN_RELEASE = "2.61."  # any other may start differently, and is left whole
_SETTINGS = {
    # The raylet's first attempt to reach its own object store fails, and it would then sleep a second.
    "RAY_raylet_client_connect_timeout_milliseconds": "10",
    "RAY_raylet_client_num_connect_attempts": "1000",
    "RAY_preload_python_modules": "ray_msched.cluster.preload",
    "RAY_kill_idle_workers_interval_ms": "0",  # an idle worker may hold a loaded reference
    # Periodic work that would disturb timings.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
}
_IDLE_AGENT = "sh -c cat"  # the raylet insists on agents that live until it closes their input
_RAYLET_FLAGS = {
    "--dashboard_agent_command": _IDLE_AGENT,
    "--runtime_env_agent_command": _IDLE_AGENT,
    "--metrics-agent-port": "-1",
    "--metrics_export_port": "-1",
    "--runtime_env_agent_port": "-1",
    "--dashboard_agent_listen_port": "-1",
}


def nothing(*_: object, **__: object) -> None:
    pass


@contextmanager
def starting() -> Iterator[dict[str, str]]:
    """Nodes that start inside are trimmed, given the yielded variables, and all end on leaving."""
    if not ray.__version__.startswith(_KNOWN_RELEASE):
        yield {}
        return
    start_process, kill_all = services.start_ray_process, Node.kill_all_processes
    started: list[psutil.Process] = []

    def start_trimmed(command: list[str], process_type: str, **options: Any) -> Any:
        is_raylet = process_type == ray._private.ray_constants.PROCESS_TYPE_RAYLET
        info = start_process(_trimmed(command) if is_raylet else command, process_type, **options)
        started.append(psutil.Process(info.process.pid))
        return info

    def kill_at_once(node: Node, **_: object) -> None:
        own = {info.process.pid for infos in node.all_processes.values() for info in infos}
        _kill_families([process for process in started if process.pid in own])
        kill_all(node, check_alive=False, wait=True)

    with ExitStack() as stack:
        for owner, name, replacement in (
            (Node, "start_monitor", nothing),
            (Node, "start_api_server", nothing),
            (Node, "start_log_monitor", nothing),
            (Node, "kill_all_processes", kill_at_once),
            (services, "start_ray_process", start_trimmed),
            (utils, "get_dashboard_dependency_error", ImportError),  # finding out imports the dashboard
            (serialization_addons, "apply", nothing),  # imports pyarrow and pydantic
        ):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        stack.callback(_kill_families, started)  # Ctrl-C can interrupt a start that Ray has not yet noted
        yield dict(_SETTINGS)


def _trimmed(command: list[str]) -> list[str]:
    program, *arguments = command
    given = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    cpus = int(given["--num_prestart_python_workers"])
    workers = str(cpus + -(-cpus // 4))  # with one for each population actor
    flags = _RAYLET_FLAGS | {"--num_prestart_python_workers": workers}
    flags["--maximum_startup_concurrency"] = workers if cpus else "1"
    kept = [argument for argument in arguments if argument.split("=")[0] not in flags]
    return [program, *kept, *(f"{flag}={value}" for flag, value in flags.items())]


def _kill_families(parents: list[psutil.Process]) -> None:
    """Ray's own way is to ask politely, which takes a second and leaves the workers to notice."""
    children: list[psutil.Process] = []
    for parent in parents:
        with suppress(psutil.NoSuchProcess):
            parent.suspend()  # so that it starts no child after the listing
            children += parent.children(recursive=True)
    for generation in (children, parents):
        for process in generation:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        deadline = time.monotonic() + 2
        for process in generation:
            with suppress(psutil.NoSuchProcess):
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.002)
