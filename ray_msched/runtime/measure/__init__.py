"""Checking a kernel against its reference, and timing it."""
