"""msprobe's overflow check for MindSpore."""

from msprobe.mindspore.debugger import PrecisionDebugger

__all__ = ["PrecisionDebugger"]
