"""The command line, under the name that released `ray submit` scripts and bundles import."""

from ray_msched.cli.app import main

__all__ = ["main"]
