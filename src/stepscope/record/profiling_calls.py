"""Counts calls of the model, which stand for steps in a loop that marks none."""

from __future__ import annotations

import contextlib
import sys
import warnings
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from stepscope.record.stepping import keep_from_dynamo

_UNRESERVED_TOOLS = (4, 3)  # of sys.monitoring


class ModelCalls:
    """The model is the first module with parameters to be called; transforms have none.

    Nothing is put on the module: that would be pickled with it, and turn off fused fast paths.
    """

    def __init__(self, on_call: Callable[[], None]) -> None:
        import torch

        self._on_call = on_call
        self._module_type = torch.nn.Module
        self._entry = torch.nn.Module._wrapped_call_impl.__code__
        self._model: int | None = None
        self._alive: Callable[[], object] = lambda: None
        self._undo = contextlib.ExitStack()
        keep_from_dynamo(self._called)

    def attach(self) -> None:
        monitoring: Any = getattr(sys, "monitoring", None)
        free = [tool for tool in _UNRESERVED_TOOLS if monitoring and not monitoring.get_tool(tool)]
        if free:
            self._monitor(monitoring, free[0])
        else:
            self._hook()

    def detach(self) -> None:
        self._undo.close()

    def _monitor(self, monitoring: Any, tool: int) -> None:
        """From Python 3.12. Neither torch nor Dynamo can see it."""

        def on_start(code: object, offset: int) -> None:
            frame = sys._getframe(1)
            self._called(frame.f_locals["self"], frame.f_back)

        keep_from_dynamo(on_start)
        monitoring.use_tool_id(tool, "stepscope")
        monitoring.register_callback(tool, monitoring.events.PY_START, on_start)
        monitoring.set_local_events(tool, self._entry, monitoring.events.PY_START)
        self._undo.callback(monitoring.free_tool_id, tool)
        self._undo.callback(monitoring.register_callback, tool, monitoring.events.PY_START, None)
        self._undo.callback(monitoring.set_local_events, tool, self._entry, 0)

    def _hook(self) -> None:
        import torch

        def before_forward(module: object, arguments: object) -> None:
            if not torch.compiler.is_compiling():
                entry = self._enclosing_call(sys._getframe())
                self._called(module, entry.f_back if entry else None)

        keep_from_dynamo(before_forward)
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
        handle = torch.nn.modules.module.register_module_forward_pre_hook(before_forward)
        self._undo.callback(handle.remove)

    def _called(self, module: object, caller: FrameType | None) -> None:
        if (self._alive() is not None and id(module) != self._model) or self._enclosing_call(
            caller
        ):
            return
        if self._alive() is None:
            if not isinstance(module, self._module_type) or not _has_parameters(module):
                return
            self._model, self._alive = id(module), weakref.ref(module)
        self._on_call()

    def _enclosing_call(self, frame: FrameType | None) -> FrameType | None:
        while frame and frame.f_code is not self._entry:
            frame = frame.f_back
        return frame


def _has_parameters(module: Any) -> bool:
    try:
        return next(module.parameters(), None) is not None
    except Exception:  # the job's own override, or a module that is half made
        return False
