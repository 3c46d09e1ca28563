"""The errors that a user can cause. Each message names the cause and the fix."""

import re

_OF_THE_MACHINE = re.compile(
    r"No space left on device|Disk quota exceeded|File too large|Read-only file system|Too many open files"
    r"|out.of.memory|MemoryError|Cannot allocate memory|memory exhausted|Killed signal|SIGKILL"
    r"|Cannot write the compile cache",
    re.IGNORECASE,
)


def tells_of_the_machine(message: str) -> bool:
    """Compilers, drivers and records of earlier releases report a machine's faults only in words."""
    return bool(_OF_THE_MACHINE.search(message))


class Error(Exception):
    """Base of every error that ray-msched raises on purpose."""


class NotTuned(Error):
    """The database has no working kernel for this workload on this device."""


class IllegalStep(Error):
    """A scheduling step was refused because it could change the result or cannot be lowered."""


class MachineFault(Error):
    """The machine lacks something, such as memory or a compiler. No candidate is to blame."""


class OutOfMemory(MachineFault, MemoryError):
    """An array does not fit in memory."""
