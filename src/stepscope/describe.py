"""Labels for memory: `describer(owner="encoder")`. They do nothing unless recording."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from stepscope.record import labels

__all__ = ["describer"]

_Function = TypeVar("_Function", bound=Callable[..., Any])


class describer:
    """Labels what a function or a `with` block allocates, or one tensor or block address."""

    def __init__(self, target: object = None, /, owner: str | None = None) -> None:
        if owner is None and isinstance(target, str):
            target, owner = None, target
        if not isinstance(owner, str):
            raise TypeError('describer needs a label, as in describer(owner="encoder")')
        if not owner:
            raise ValueError("describer's owner must not be empty")
        self.owner = owner
        if target is not None:
            labels.tag(target, owner)

    # The state is the thread's, so one object may enter and another exit.
    def __enter__(self) -> describer:
        labels.enter(self.owner)
        return self

    def __exit__(self, *exception: object) -> None:
        labels.leave(self.owner)

    def __call__(self, function: _Function) -> _Function:
        @functools.wraps(function)
        def labelled(*args: object, **kwargs: object) -> object:
            labels.enter(self.owner)  # torch.compile cannot trace `with self`
            try:
                return function(*args, **kwargs)
            finally:
                labels.leave(self.owner)

        @functools.wraps(function)
        async def labelled_coroutine(*args: object, **kwargs: object) -> object:
            with self:
                return await function(*args, **kwargs)

        is_coroutine = inspect.iscoroutinefunction(function)
        return cast(_Function, labelled_coroutine if is_coroutine else labelled)
