"""Records as pandas frames, pictures and reports."""

from ray_msched.analysis.corpus import load_corpus, load_spaces
from ray_msched.analysis.export import export
from ray_msched.analysis.frame import load, load_runs, with_decisions
from ray_msched.analysis.plots import plot_convergence, plot_predictions, plot_roofline, plot_timeline
from ray_msched.analysis.progress import arm_costs, convergence, trials_to_reach
from ray_msched.analysis.report import write_report
from ray_msched.analysis.significance import paired_tests, rank_arms, verdict
from ray_msched.analysis.sizes import by_size, plot_sizes
from ray_msched.analysis.summaries import best, best_so_far, compare_arms, failures, wall_time

__all__ = [
    "arm_costs",
    "best",
    "best_so_far",
    "by_size",
    "compare_arms",
    "convergence",
    "export",
    "failures",
    "load",
    "load_corpus",
    "load_runs",
    "load_spaces",
    "paired_tests",
    "plot_convergence",
    "plot_predictions",
    "plot_roofline",
    "plot_sizes",
    "plot_timeline",
    "rank_arms",
    "trials_to_reach",
    "verdict",
    "wall_time",
    "with_decisions",
    "write_report",
]
