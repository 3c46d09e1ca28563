"""What a computation must give, worked out in NumPy from the user's tensors, with no schedule involved."""

from ray_msched.ir.reference.expected import Expected, evaluate, expect

__all__ = ["Expected", "evaluate", "expect"]
