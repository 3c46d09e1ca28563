"""`ray-msched workloads`."""

from __future__ import annotations

from ray_msched.operators import SUITE, list_workloads


def workloads() -> None:
    """List the named workloads, with their parameters and defaults."""
    for name, parameters, description in list_workloads():
        defaults = ",".join(f"{key}={str(value).lower()}" for key, value in parameters.items())
        summary = description.strip().partition("\n")[0]
        print(f"{name}:{defaults}\n    {summary}")
    print("\nThe benchmark suite, by its short names:")
    for name, spec in SUITE.items():
        print(f"{name}  {spec}")
