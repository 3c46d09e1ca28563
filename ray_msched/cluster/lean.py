"""Trims a private Ray to its control store, its raylet and its workers.

A stock head also starts five Python processes, for autoscaling, logs, the dashboard, metrics and
runtime environments. Tuning uses none, and on two cores they make the start four times as long. Ray
has no options for leaving them out, so this is the one module that reaches into how it starts. A Ray of
another release, or one that lacks any of these names, is left whole, behind a dead end.
"""

from __future__ import annotations

import functools
import pkgutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil
import ray

from ray_msched.cluster.dead_end import dead_end
from ray_msched.cluster.private import KNOWN_RELEASE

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
    """Nodes that start inside are trimmed if they can be, given the yielded variables, and end on leaving."""
    started: list[psutil.Process] = []
    with ExitStack() as stack:
        if not (replacements := _replacements(started)):
            yield stack.enter_context(dead_end())
            return
        for owner, name, replacement in replacements:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        stack.callback(_kill_families, started)  # Ctrl-C can interrupt a start that Ray has not yet noted
        yield dict(_SETTINGS)


def _replacements(started: list[psutil.Process]) -> list[tuple[Any, str, Any]]:
    """All of them, or none."""
    if not ray.__version__.startswith(KNOWN_RELEASE):
        return []

    def start_trimmed(command: list[str], *arguments: Any, **options: Any) -> Any:
        info = start_process(_trimmed(command), *arguments, **options)
        with suppress(AttributeError):  # then Ray stops it, in its own slower way
            started.append(psutil.Process(info.process.pid))
        return info

    def kill_at_once(node: Any, *arguments: Any, **options: Any) -> None:
        with suppress(AttributeError):
            own = {info.process.pid for infos in node.all_processes.values() for info in infos}
            _kill_families([process for process in started if process.pid in own])
        kill_all(node, *arguments, **options)

    try:
        node, services, utils, addons = (
            pkgutil.resolve_name(f"ray.{name}")
            for name in (
                "_private.node:Node",
                "_private.services",
                "_private.utils",
                "util.serialization_addons",
            )
        )
        start_process, kill_all = services.start_ray_process, node.kill_all_processes
        # Out of the terminal's reach, or Ctrl-C would end the node under the driver, which then reports it.
        apart = functools.partial(services.ConsolePopen, process_group=0)
    except (ImportError, AttributeError):
        return []
    replacements = [
        (node, "start_monitor", nothing),
        (node, "start_api_server", nothing),
        (node, "start_log_monitor", nothing),
        (node, "kill_all_processes", kill_at_once),
        (services, "start_ray_process", start_trimmed),
        (services, "ConsolePopen", apart),
        (utils, "get_dashboard_dependency_error", ImportError),  # finding out imports the dashboard
        (addons, "apply", nothing),  # imports pyarrow and pydantic
    ]
    return replacements if all(hasattr(owner, name) for owner, name, _ in replacements) else []


def _trimmed(command: list[str]) -> list[str]:
    """Only a raylet that takes all of these flags is changed."""
    program, *arguments = command
    given = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    expected = {*_RAYLET_FLAGS, "--num_prestart_python_workers", "--maximum_startup_concurrency"}
    if not given.keys() >= expected - {"--dashboard_agent_listen_port"}:  # which Ray passes only if asked to
        return command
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
