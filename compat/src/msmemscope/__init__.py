"""msMemScope's Python interface, on stepscope. Importing it loads neither torch nor DuckDB."""

from msmemscope import describe
from msmemscope.analyzers import (
    analyze,
    check_inefficient,
    check_leaks,
    get_analyzer_config,
    list_analyzers,
)
from msmemscope.job import tracer, watcher
from msmemscope.job.control import config, start, step, stop
from msmemscope.job.frameworks import cleanup_framework_hooks, init_framework_hooks
from msmemscope.job.snapshots import TakeSnapshot, take_snapshot
from msmemscope.job.tracer import RecordFunction

__all__ = [
    "RecordFunction",
    "TakeSnapshot",
    "analyze",
    "check_inefficient",
    "check_leaks",
    "cleanup_framework_hooks",
    "config",
    "describe",
    "get_analyzer_config",
    "init_framework_hooks",
    "list_analyzers",
    "start",
    "step",
    "stop",
    "take_snapshot",
    "tracer",
    "watcher",
]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    advice = ""
    if name == "enable_npu_sanitizer":
        advice = ": stepscope has no stream race checker. Use torch_npu's own sanitizer."
    raise AttributeError(f"module 'msmemscope' has no attribute {name!r}{advice}")
