"""Compiled code as a Python function: loading, calling and saving it."""
