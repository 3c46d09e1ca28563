"""From a schedule to source code."""

from ray_msched.codegen.generate import generate
from ray_msched.codegen.program import Argument, Program

__all__ = ["Argument", "Program", "generate"]
