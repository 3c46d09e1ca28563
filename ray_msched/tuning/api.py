"""`tune` and `tune_many`. Each starts its clock before importing the machinery, as that is start-up too."""

# ruff: noqa: RUF009  (`option` makes a field)
from __future__ import annotations

import functools
import inspect
import time
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import TYPE_CHECKING, Any, ParamSpec

from ray_msched.tuning.options import OPTIONS, Options, Part, option

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from ray_msched.ir import ComputeDAG
    from ray_msched.search import TaskScheduler
    from ray_msched.target import Target
    from ray_msched.tuning.result import TuneResult

_Arguments = ParamSpec("_Arguments")


@dataclass(frozen=True)
class _Request(Options):
    """The arguments of `tune`: every option, and those that only make sense for one workload."""

    dag: ComputeDAG | str
    _: KW_ONLY
    target: str | Target | None = option(None, "The device; this machine by default.")
    inputs: Sequence[ArrayLike] | None = option(
        None, "Arrays to check and time with, in place of random ones."
    )
    reference: Callable[..., Any] | None = option(
        None, "The function that the kernel will replace: checked first, and raced last."
    )


def _taking(
    request: Callable[_Arguments, _Request],
) -> Callable[[Callable[[_Request], TuneResult]], Callable[_Arguments, TuneResult]]:
    """Give a function the request's fields as its parameters: in calls, in `help` and for type checkers."""

    def decorate(function: Callable[[_Request], TuneResult]) -> Callable[_Arguments, TuneResult]:
        @functools.wraps(function)
        def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> TuneResult:
            signature.bind(*args, **kwargs)  # so that a misspelt argument's error names no private class
            return function(request(*args, **kwargs))

        signature = inspect.signature(request).replace(return_annotation="TuneResult")
        described = [f"    {f.name}: {f.metadata['description']}" for f in fields(_Request) if f.metadata]
        call.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Args:", *described])
        vars(call)["__signature__"] = signature
        return call

    return decorate


@_taking(_Request)
def tune(request: _Request) -> TuneResult:
    """Search for the fastest kernel of `dag`, a ComputeDAG or a workload's name.

    A part, such as a cost model or a rule, may be a name, `module:Class`, a class or an object. A list of
    parts replaces the default ones. With `db=None` no records are kept. With no `address`, a private Ray is
    started, unless the caller has initialised one. Raises NotTuned if no candidate worked.
    """
    started = time.monotonic()
    from ray_msched.tuning import session

    options = Options(**{name: getattr(request, name) for name in OPTIONS})
    return session.tune_one(started, request.dag, request.target, request.inputs, request.reference, options)


def tune_many(
    workloads: Sequence[ComputeDAG | str],
    *,
    weights: Sequence[float] | None = None,
    targets: Sequence[str | Target] = ("cpu",),
    task_scheduler: Part[TaskScheduler] = "gradient",
    **options: Any,
) -> list[TuneResult]:
    """Tune each workload on each target, under one budget and with one cost model.

    Takes the options of `tune`; with no budget, it is 64 trials a task. A weight is how often its
    workload runs. `cpu:*` stands for every kind of node. Results come by workload and then by target,
    and one that has no kernel has an `error`.
    """
    started = time.monotonic()
    from ray_msched.tuning import session

    return session.tune_all(started, workloads, weights, targets, task_scheduler, options)
