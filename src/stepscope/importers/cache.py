"""Keeps the cache of imports and unpacked archives from growing for ever."""

from __future__ import annotations

import contextlib
import shutil
import time
from pathlib import Path

_UNUSED_SECONDS = 30 * 24 * 3600


def forget_unused(cache: Path) -> None:
    for entry in cache.iterdir():
        with contextlib.suppress(OSError):
            if entry.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                shutil.rmtree(entry)
