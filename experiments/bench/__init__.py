"""Races tuned kernels against PyTorch, NumPy and TVM: `python -m experiments.bench --help`."""
