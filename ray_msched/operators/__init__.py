"""Named workloads, each only an expression."""

from ray_msched.operators.registry import SUITE, Workload, list_workloads, parse_spec, workload

__all__ = ["SUITE", "Workload", "list_workloads", "parse_spec", "workload"]
