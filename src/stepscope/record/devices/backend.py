"""What an accelerator backend provides, and when its adapter is loaded."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from stepscope.log.errors import StepscopeError
from stepscope.record import build, core
from stepscope.record.import_hook import after_import

SOURCES = build.NATIVE / "devices"


class Backend(Protocol):
    label: str  # as in "NPU memory"
    module: str  # `torch.cuda`, or its like
    uncached_variable: str  # the environment variable that turns its caching allocator off

    def is_built(self) -> bool:
        """Whether the imported package can drive this kind of device at all."""

    def library(self) -> Path:
        """The adapter, compiled for the installed release."""

    def describe(self) -> str: ...


class Connection:
    """One backend's adapter in this process. Its hooks stay for good, idle between recordings."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._adapter: ctypes.CDLL | None = None
        self._gap: Callable[[str], None] = lambda text: None
        self._waiting = False  # for the job to import the package or to initialise the device

    def attach(self, gap: Callable[[str], None]) -> None:
        self._gap = gap
        if not self._waiting:
            self._waiting = True
            after_import(self._backend.module, lambda: self._harmlessly(self._wait_for_device))

    def catch_up(self) -> None:
        if self._adapter is not None:
            self._adapter.stepscope_catch_up()

    def _wait_for_device(self) -> None:
        # A tracker attached before the device is initialised hears nothing. Deferred calls run
        # right after that, before any thread is allowed to allocate.
        if self._backend.is_built():
            sys.modules[self._backend.module]._lazy_call(lambda: self._harmlessly(self._connect))

    def _connect(self) -> None:
        self._waiting = False
        if not core.load().recording():
            return
        variable = self._backend.uncached_variable
        if os.environ.get(variable, "0") not in ("", "0"):
            raise StepscopeError(f"{variable} turns the caching allocator off. Unset it")
        adapter = self._adapter or ctypes.CDLL(str(self._backend.library()))
        adapter.stepscope_attach.restype = ctypes.c_char_p
        adapter.stepscope_catch_up.restype = None
        if failure := adapter.stepscope_attach():
            raise StepscopeError(failure.decode(errors="replace"))
        self._adapter = adapter

    def _harmlessly(self, action: Callable[[], None]) -> None:
        """An exception here would come out of the job's own import or first use of the device."""
        try:
            action()
        except Exception as error:
            self._waiting = False
            self._gap(f"{self._backend.label} memory is not recorded: {str(error).rstrip('.')}.")
