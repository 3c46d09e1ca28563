"""Ray's private names, apart from those in lean.py. Any release may drop them, so each use is guarded."""

from __future__ import annotations

import ipaddress
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from ray_msched.cluster.caller import environment, handlers_kept
from ray_msched.errors import Error

KNOWN_RELEASE = "2.61."
MULTI_NODE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_READ_AT_IMPORT = {
    "ENABLE_RAY_CLUSTER": (MULTI_NODE, sys.platform == "linux"),
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": ("RAY_ENABLE_UV_RUN_RUNTIME_ENV", True),
}


def ray_error(problem: str, cause: BaseException | None = None) -> Error:
    """One sentence, with the last line of `cause` and the ways round a Ray that does not work."""
    version = getattr(sys.modules.get("ray"), "__version__", "")
    if cause is not None:
        lines = [line.strip() for line in str(cause).splitlines() if line.strip()]
        problem += f" ({lines[-1].rstrip('.')[:300] if lines else type(cause).__name__})"
    install = "" if version.startswith(KNOWN_RELEASE) else f"install 'ray=={KNOWN_RELEASE}*', or "
    return Error(
        f"{f'Ray {version}'.strip()} {problem}: {install}tune without it, at the address 'in-process'."
    )


@contextmanager
def needing(what: str) -> Iterator[None]:
    """For code that fails only if Ray has changed."""
    try:
        yield
    except (ImportError, AttributeError, TypeError, KeyError) as error:
        raise ray_error(f"lacks {what}", error) from error


@contextmanager
def imported_ray(settings: Mapping[str, str]) -> Iterator[None]:
    """Hold Ray to `settings` even if it read the environment, or a token, before now."""
    try:
        with environment(settings), handlers_kept():
            import ray  # noqa: F401
    except Exception as error:
        raise ray_error("cannot be imported", error) from error
    with environment(settings):
        _read_environment_again()
    try:
        yield
    finally:
        _read_environment_again()


def _read_environment_again() -> None:
    """Where this fails, `require_loopback` refuses or Ray rejects the token, so nothing passes unnoticed."""
    constants = sys.modules.get("ray._private.ray_constants")
    for name, (variable, default) in _READ_AT_IMPORT.items():
        if hasattr(constants, name):
            setattr(constants, name, os.environ.get(variable, str(default)).lower() in ("1", "true"))
    with suppress(KeyError, AttributeError, TypeError):
        sys.modules["ray._raylet"].AuthenticationTokenLoader.instance().reset_cache()


def require_loopback() -> None:
    """Asks Ray, before it starts, whether it has taken the settings that keep it on this machine."""
    import ray

    with needing("the settings that keep it on this machine"):
        from ray._common.usage import usage_lib
        from ray._private import ray_constants

        # The address comes last: a Ray that has lost the setting would look up a route to find it.
        is_held = (
            not usage_lib.usage_stats_enabled()
            and "://" not in usage_lib._usage_stats_report_url()
            and ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR == MULTI_NODE
            and not ray_constants.ENABLE_RAY_CLUSTER
            and _is_loopback(ray.util.get_node_ip_address())
        )
    if not is_held:
        raise ray_error("ignores the settings that keep it on this machine")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def begin_run(run: str) -> None:
    """Puts the run's key in Ray's store, and tries `is_running`, whose failure workers could not report."""
    import ray

    with needing("the store that tells workers when a run ends"):
        from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_put  # noqa: F401

        _internal_kv_put(run, ray.get_runtime_context().get_job_id().encode())
        is_running(run)


def end_run(run: str) -> None:
    from ray.experimental.internal_kv import _internal_kv_del

    _internal_kv_del(run)


def is_running(run: str) -> bool:
    from ray.experimental.internal_kv import _internal_kv_get, internal_kv_get_gcs_client

    if not (job := _internal_kv_get(run)):
        return False
    jobs = internal_kv_get_gcs_client().get_all_job_info(
        job_or_submission_id=job.decode(),
        skip_submission_job_info_field=True,
        skip_is_running_tasks_field=True,
    )
    # A driver that was killed could not remove its key.
    return not any(info.is_dead for info in jobs.values())
