"""Checking and timing kernels on a GPU."""
