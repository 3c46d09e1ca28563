"""Kept for `frontend.cli.main`, which users' copies of the `ray submit` script import."""
