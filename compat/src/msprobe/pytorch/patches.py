"""Replaces attributes for a while, and leaves nothing behind."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


def wrap(undo: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Until `undo` closes, `owner.name(...)` is `around(original, ...)`."""
    original, inherited = getattr(owner, name), name not in vars(owner)
    in_force = True

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if in_force else original(*args, **kwargs)

    def restore() -> None:
        nonlocal in_force
        in_force = False
        if vars(owner).get(name) is not wrapper:  # someone has wrapped it since, and keeps theirs
            return
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    setattr(owner, name, wrapper)
    undo.callback(restore)
