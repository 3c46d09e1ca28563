"""Experiment files: reading them, running them, and sending them to a cluster."""
