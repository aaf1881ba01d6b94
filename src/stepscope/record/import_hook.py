"""Runs a callback once the job has imported a module, without importing it ourselves."""

from __future__ import annotations

import importlib.util
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder:
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[], None]]] = {}
        self._local = threading.local()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.waiting or getattr(self._local, "searching", False):
            return None
        self._local.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._local.searching = False
        if spec and spec.loader:
            loader: Any = _Loader(spec.loader, lambda: self._imported(name))
            spec.loader = loader
        return spec

    def _imported(self, name: str) -> None:
        for callback in self.waiting.pop(name, []):
            callback()


class _Loader:
    def __init__(self, real: Any, done: Callable[[], None]) -> None:
        self._real, self._done = real, done

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._real
        if module.__spec__:
            module.__spec__.loader = self._real
        self._real.exec_module(module)
        self._done()


_finder = _Finder()


def after_import(name: str, callback: Callable[[], None]) -> None:
    """Call back now if `name` is imported, else when it has been. The callback must not raise."""
    if name in sys.modules:
        callback()
        return
    _finder.waiting.setdefault(name, []).append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
