"""The vendor's log lines, and its exception."""

from __future__ import annotations

import os
import time

from stepscope.log.errors import StepscopeError


class MsprobeException(StepscopeError):
    """A bad argument or configuration."""


def say(level: str, text: str) -> None:
    print(f"{time.strftime('%Y-%m-%d %H:%M:%S')} ({os.getpid()}) [{level}] {text}", flush=True)
