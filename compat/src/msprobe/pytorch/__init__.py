"""msprobe's interface for PyTorch."""

from msprobe.pytorch.debugger import PrecisionDebugger, module_dump, module_dump_end
from msprobe.pytorch.seeding import seed_all

__all__ = ["PrecisionDebugger", "module_dump", "module_dump_end", "seed_all"]
