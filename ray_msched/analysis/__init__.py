"""Records as pandas frames, pictures and reports."""

from ray_msched.analysis.export import export
from ray_msched.analysis.frame import load, load_runs, with_decisions
from ray_msched.analysis.plots import plot_convergence, plot_predictions, plot_roofline, plot_timeline
from ray_msched.analysis.report import write_report
from ray_msched.analysis.summaries import best, best_so_far, compare_arms, failures, wall_time

__all__ = [
    "best",
    "best_so_far",
    "compare_arms",
    "export",
    "failures",
    "load",
    "load_runs",
    "plot_convergence",
    "plot_predictions",
    "plot_roofline",
    "plot_timeline",
    "wall_time",
    "with_decisions",
    "write_report",
]
