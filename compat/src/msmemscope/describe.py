"""`describer` labels memory, as a decorator, in a `with` block, or on one tensor."""

from stepscope.describe import describer

__all__ = ["describer"]
