"""From an `address` to workers."""

from __future__ import annotations

import ipaddress
import logging
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from ray_msched.cluster.caller import environment, handlers_kept, process_kept
from ray_msched.cluster.local import LOOPBACK_ONLY, NO_OUTWARD_TRAFFIC, local_ray
from ray_msched.cluster.private import imported_ray, needing
from ray_msched.errors import Error
from ray_msched.search import LocalWorkers, Workers

IN_PROCESS = "in-process"

_FORMS = f"Give HOST:PORT, 'auto' or '{IN_PROCESS}', or leave it out for a private Ray on this machine."

# A process has one connection to Ray. Another thread must not borrow one that is about to be closed.
_connection = threading.RLock()


def runs_on_this_machine(address: str | None) -> bool:
    """Whether `connect(address)` is sure to use no other machine."""
    return address == IN_PROCESS or (address in (None, "local") and not _is_initialised())


@contextmanager
def connect(
    address: str | None = None, meanwhile: Callable[[], None] = lambda: None, parts: Sequence[object] = ()
) -> Iterator[Workers]:
    """Use the Ray that the caller has initialised, or join `address`, or start a private one.

    A node is used only if it has the driver's versions and can load `parts`.
    """
    with ExitStack() as stack:
        if address == IN_PROCESS:
            yield stack.enter_context(closing(LocalWorkers()))
            return
        is_private = False
        with _connection:
            if _is_initialised():
                _require_current(address)
            else:
                stack.enter_context(_connection)
                is_private = address in (None, "local")
                stack.enter_context(local_ray(meanwhile=meanwhile) if is_private else _joined(str(address)))
        with needing("a name that ray-msched uses"):
            from ray_msched.cluster.workers import RayWorkers

        workers = RayWorkers(parts)
        # A private Ray ends whole. It may be dead already, if a scheduler signalled the whole job.
        if not is_private:
            stack.callback(workers.close)
        workers.wait_for_probes()
        yield workers


def _is_initialised() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _require_current(address: str | None) -> None:
    import ray

    current = ray.get_runtime_context().gcs_address
    if address not in (None, "auto", current):
        raise Error(f"This process is connected to Ray at {current}, not {address}. Leave out the address.")


@contextmanager
def _joined(address: str) -> Iterator[None]:
    settings = NO_OUTWARD_TRAFFIC | (LOOPBACK_ONLY if address != "auto" and _is_loopback(address) else {})
    with process_kept(), imported_ray(settings):
        import ray

        try:
            with environment(settings), handlers_kept():
                ray.init(address=address, logging_level=logging.ERROR)
        except Exception as error:
            ray.shutdown()
            raise Error(f"Cannot join Ray at {address}: {error}\n{_FORMS}") from error
        try:
            yield
        finally:
            ray.shutdown()


def _is_loopback(address: str) -> bool:
    """Also refuses an address where nothing listens, which Ray would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal():
        raise Error(f"Cannot read the address {address!r}. {_FORMS}")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout=10) as connection:
            return ipaddress.ip_address(connection.getpeername()[0]).is_loopback
    except (OSError, OverflowError, UnicodeError) as error:
        raise Error(f"No Ray answers at {address}: {error}. Check that its head is running.") from None
