"""The errors that a user can cause. Each message names the cause and the fix."""


class Error(Exception):
    """Base of every error that ray-msched raises on purpose."""


class NotTuned(Error):
    """The database has no working kernel for this workload on this device."""


class IllegalStep(Error):
    """A scheduling step was refused because it could change the result or cannot be lowered."""
