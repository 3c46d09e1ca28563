"""The benchmark's tables, and its plot of the best time so far."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from experiments.bench.plan import PARTS_OF_TVMS_TIME, Plan
from experiments.bench.stages import CaseResult
from experiments.bench.tvm_cases import named_operator

Results = dict[str, CaseResult]
Column = Callable[[CaseResult], float | None]

_COLOURS = {"tuned": "C0", "tenth": "C2", "twentieth": "C2", "earlier": "C4", "tvm": "C1"}


def write_report(plan: Plan, results: Results, overhead: dict[str, float] | None) -> str:
    budget = f"{plan.trials} trials" + (f" or {plan.seconds:g} s" if plan.seconds else "")
    sections = [
        f"On {plan.target.name}. Tuned for {budget}; medians of {plan.seeds} seed(s) and {plan.rounds} "
        "alternating round(s). The library is PyTorch, or for a matmul the faster of PyTorch and NumPy.",
        _table(results, _AGAINST_LIBRARIES),
        _summary(results),
    ]
    if any("tvm" in result.seconds for result in results.values()):
        sections += [
            f"TVM had {plan.tvm_trials} trials. A tenth or a twentieth is that part of its wall time.",
            _table(results, _AGAINST_TVM),
        ]
    if plan.earlier:
        sections += [f"Earlier is the version in {plan.earlier.name}.", _table(results, _AGAINST_EARLIER)]
    if overhead:
        times = ", ".join(f"{name} {seconds * 1e6:.2f} µs" for name, seconds in overhead.items())
        ratio = overhead["kernel on arrays"] / overhead["np.add"]
        sections.append(f"One call on four elements: {times}. On arrays that is {ratio:.2f}× np.add.")
    report = "\n\n".join(filter(None, sections)) + "\n"
    (plan.folder / "report.md").write_text(report, "utf-8")
    if tuned := {case: result for case, result in results.items() if result.tunings}:
        _plot(tuned).savefig(plan.folder / "best-so-far.png", dpi=110)
    return report


def _library(result: CaseResult) -> float | None:
    return min(filter(None, map(result.median, ("torch", "numpy"))), default=None)


def _time(contestant: str) -> Column:
    return lambda result: result.median(contestant)


def _wall(contestant: str) -> Column:
    return lambda result: _median([tuning["wall_seconds"] for tuning in result.tunings.get(contestant, [])])


def _ratio(above: Column, below: Column) -> Column:
    return lambda result: a / b if (a := above(result)) and (b := below(result)) else None


def _micro(contestant: str) -> Column:
    return _ratio(_time(contestant), lambda _: 1e-6)


def _report_errors(result: CaseResult) -> list[float]:
    """How far the time that tuning reported is from one taken straight afterwards, seed by seed."""
    tunings = result.tunings.get("tuned", [])
    return [abs(tuning["reported_seconds"] / tuning["afresh_seconds"] - 1) for tuning in tunings]


def _drifts(result: CaseResult) -> list[float]:
    """The same against the race, which is minutes later."""
    pairs = zip(result.tunings.get("tuned", []), result.seconds.get("tuned", []), strict=True)
    return [abs(tuning["reported_seconds"] / afresh - 1) for tuning, afresh in pairs]


def _median(values: list[float]) -> float | None:
    return statistics.median(values) if values else None


_SPEED_UPS = {
    "Tuned against the library": _ratio(_library, _time("tuned")),
    "Untuned against the library": _ratio(_library, _time("untuned")),
    "TVM against the library": _ratio(_library, _time("tvm")),
    "Tuned against TVM": _ratio(_time("tvm"), _time("tuned")),
    **{f"{part.title()} against TVM": _ratio(_time("tvm"), _time(part)) for part in PARTS_OF_TVMS_TIME},
    "Tuned against TVM at equal trials": _ratio(_time("equal"), _time("tuned")),
    "Tuned against the earlier version": _ratio(_time("earlier"), _time("tuned")),
    "Tuning against the earlier version's": _ratio(_wall("earlier"), _wall("tuned")),
}
_AGAINST_LIBRARIES: list[tuple[str, str, Column]] = [
    ("PyTorch µs", "{:,.1f}", _micro("torch")),
    ("NumPy µs", "{:,.1f}", _micro("numpy")),
    ("Tuned µs", "{:,.1f}", _micro("tuned")),
    ("Speed-up", "{:.2f}×", _SPEED_UPS["Tuned against the library"]),
    ("GFLOP/s", "{:.0f}", _ratio(lambda result: result.flops / 1e9, _time("tuned"))),
    ("Of roofline", "{:.0%}", _ratio(lambda result: result.roof_seconds, _time("tuned"))),
    ("Tuning s", "{:.0f}", _wall("tuned")),
    ("Reported time off by", "{:.0%}", lambda result: _median(_report_errors(result))),
    ("Untuned µs", "{:,.1f}", _micro("untuned")),
    ("Untuned speed-up", "{:.2f}×", _SPEED_UPS["Untuned against the library"]),
]
_AGAINST_TVM: list[tuple[str, str, Column]] = [
    ("TVM µs", "{:,.1f}", _micro("tvm")),
    ("TVM tuning s", "{:.0f}", _wall("tvm")),
    *(
        column
        for part in PARTS_OF_TVMS_TIME
        for column in (
            (f"{part.title()} µs", "{:,.1f}", _micro(part)),
            (f"{part.title()} tuning s", "{:.0f}", _wall(part)),
            (f"{part.title()} speed-up", "{:.2f}×", _SPEED_UPS[f"{part.title()} against TVM"]),
        )
    ),
    ("TVM at equal trials µs", "{:,.1f}", _micro("equal")),
    ("Tuned speed-up on that", "{:.2f}×", _SPEED_UPS["Tuned against TVM at equal trials"]),
]
_AGAINST_EARLIER: list[tuple[str, str, Column]] = [
    ("Earlier µs", "{:,.1f}", _micro("earlier")),
    ("Tuned speed-up on that", "{:.2f}×", _SPEED_UPS["Tuned against the earlier version"]),
    ("Earlier tuning s", "{:.0f}", _wall("earlier")),
    ("Tuning s", "{:.0f}", _wall("tuned")),
]


def _table(results: Results, columns: list[tuple[str, str, Column]]) -> str:
    shown = [
        column for column in columns if any(column[2](result) is not None for result in results.values())
    ]
    rows = [
        [case, *("" if (value := get(result)) is None else form.format(value) for _, form, get in shown)]
        for case, result in results.items()
    ]
    return _markdown(["Case", *(title for title, _, _ in shown)], rows) if shown else ""


def _summary(results: Results) -> str:
    matmuls = {case for case in results if named_operator(case)[0] == "matmul"}
    rows = []
    for title, column in _SPEED_UPS.items():
        groups = {"operators": results.keys() - matmuls, "matmuls": matmuls}
        for group, cases in ({"all": set(results)} if "against TVM" in title else groups).items():
            if ratios := {case: ratio for case in cases if (ratio := column(results[case]))}:
                mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
                rows.append(
                    [f"{title}, {group}", str(len(ratios)), f"{mean:.2f}×", f"{ratios[worst]:.2f}× ({worst})"]
                )
    summary = _markdown(["Speed-up", "Cases", "Geometric mean", "Lowest"], rows) if rows else ""
    if errors := [error for result in results.values() for error in _report_errors(result)]:
        drift = statistics.median(each for result in results.values() for each in _drifts(result))
        summary += (
            f"\n\nIn the median, reported times differ by {statistics.median(errors):.1%} from ones taken "
            f"straight afterwards, and by {drift:.1%} from the race's."
        )
    return summary


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, rule, *rows)
    )


def _plot(results: Results) -> Figure:
    columns = min(5, len(results))
    rows = math.ceil(len(results) / columns)
    figure = Figure(figsize=(3.2 * max(2, columns), 2.6 * rows + 0.4), layout="constrained")
    legend = {}
    for place, (case, result) in enumerate(results.items(), 1):
        axes = figure.add_subplot(rows, columns, place, xscale="log", yscale="log")
        axes.set_title(case, fontsize=9, parse_math=False)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())
        for contestant, tunings in result.tunings.items():
            for tuning in (tuning for tuning in tunings if tuning["history"]):
                elapsed, seconds = np.array([*sorted(tuning["history"]), [tuning["wall_seconds"], np.inf]]).T
                best = 1e6 * np.minimum.accumulate(seconds)
                (legend[contestant],) = axes.step(elapsed, best, where="post", color=_COLOURS[contestant])
        if library := _library(result):
            legend["library"] = axes.axhline(1e6 * library, color="grey", linestyle="--")
    figure.supxlabel("Wall time, s")
    figure.supylabel("Best time so far, µs")
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=len(legend))
    return figure
