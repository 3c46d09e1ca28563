"""Lowering passes. Each takes a block and a target, and returns a block that computes the same."""
