"""`watcher.watch` and `watcher.remove`: dump a tensor around every operator."""

from __future__ import annotations

from typing import Any

from msmemscope.job.control import collecting, current
from msmemscope.settings import UsageError


def watch(target: Any, /, *, name: str, length: int | None = None, dump_nums: int = -1) -> None:
    """Watch a tensor, or `length` bytes at an address, for at most `dump_nums` dumps."""
    _check(target)
    if not isinstance(name, str) or not isinstance(dump_nums, int):
        raise TypeError("watch(): name must be a string, and dump_nums an integer.")
    if not 0 < len(name.encode()) <= 64:
        raise UsageError("watch(): name must have 1 to 64 bytes.")
    if dump_nums < -1:
        raise UsageError("watch(): dump_nums is a count, or -1 for no limit.")
    if isinstance(target, int) and not (isinstance(length, int) and length > 0):
        raise UsageError("watch(): an address needs a positive length=, in bytes.")
    if collecting():
        from stepscope.record.watching import watcher

        watcher().add(target, name=name, length=length, dump_limit=dump_nums)


def remove(target: Any, /, *, length: int | None = None) -> None:
    """Stop watching a tensor or an address. The address alone identifies a range."""
    _check(target)
    if current():
        from stepscope.record.watching import watcher

        watcher().remove(target)


def _check(target: object) -> None:
    import torch

    if not isinstance(target, int | torch.Tensor):
        raise TypeError(f"give a tensor or an address, not a {type(target).__name__}.")
