"""Where a walk starts: named variables, the longest-lived first."""

from __future__ import annotations

import inspect
import sys
import threading
import types
from dataclasses import dataclass
from typing import Any

from stepscope.log.user_code import is_user_file
from stepscope.record.survey.objects import instance_dict, is_a, text_at

# A notebook's handles on its own shell, which lead to the whole kernel.
_SHELL_NAMES = frozenset({"get_ipython", "exit", "quit", "In", "_ih", "_dh"})


@dataclass(eq=False)
class Root:
    """Variables of one scope."""

    variables: dict[str, object]
    prefix: str = ""  # "module." for the globals of another module
    scope: str | None = None
    in_library: bool = False
    cycle: str | None = None  # for garbage, what forms the cycle


class Roots:
    def __init__(self) -> None:
        self._modules_seen: set[str] = set()
        self.user_modules = {"__main__"}

    def of_user(self) -> list[Root]:
        self._find_user_modules()
        frames = [frame for frame in running_frames() if _is_users(frame)]
        main = instance_dict(sys.modules.get("__main__")) or {}
        scripts = {id(main): main}
        modules = {}
        for name in sorted(self.user_modules):
            namespace = instance_dict(sys.modules.get(name))
            if namespace is not None and namespace is not main:
                modules[id(namespace)] = namespace
        for frame in frames:  # runpy and exec give code globals that are in no module
            module = sys.modules.get(text_at(frame.f_globals, "__name__"))
            if instance_dict(module) is not frame.f_globals:
                scripts[id(frame.f_globals)] = frame.f_globals
        return [
            *(Root(_variables(namespace)) for namespace in scripts.values()),
            *(module_root(namespace) for namespace in modules.values()),
            *(_frame_root(frame, in_library=False) for frame in frames),
        ]

    def of_libraries(self) -> list[Root]:
        return [
            _frame_root(frame, in_library=True)
            for frame in running_frames()
            if not _is_users(frame)
        ]

    def _find_user_modules(self) -> None:
        for name in sys.modules.keys() - self._modules_seen:
            self._modules_seen.add(name)
            if name.startswith(("torch.", "sympy.", "numpy.", "stepscope.")):
                continue
            file = text_at(instance_dict(sys.modules.get(name)) or {}, "__file__")
            if file and is_user_file(file):
                self.user_modules.add(name)


def module_root(namespace: dict[str, Any]) -> Root:
    name, file = text_at(namespace, "__name__"), text_at(namespace, "__file__")
    if name == "__main__":
        return Root(_variables(namespace))
    return Root(_variables(namespace), f"{name}.", in_library=not (file and is_user_file(file)))


def running_frames() -> list[types.FrameType]:
    """Every thread's frames but ours: the main thread first, and outermost first."""
    tops = sys._current_frames()
    del tops[threading.get_ident()]  # this very frame, which would make a cycle with `tops`
    tops[threading.get_ident()] = sys._getframe(1)
    main = threading.main_thread().ident
    frames: list[types.FrameType] = []
    for thread in sorted(tops, key=main.__ne__):
        stack = []
        frame: types.FrameType | None = tops[thread]
        while frame is not None:
            if not text_at(frame.f_globals, "__name__").startswith("stepscope."):
                stack.append(frame)
            frame = frame.f_back
        frames += reversed(stack)
    return frames


def in_backward() -> bool:
    """The engine's threads free saved tensors and swap gradients without taking the GIL."""
    return any(frame.f_code.co_name == "_engine_run_backward" for frame in running_frames())


def in_comprehension() -> bool:
    """From 3.12 on comprehensions have no frame, and this cannot tell."""
    names = ("<listcomp>", "<dictcomp>")
    return any(frame.f_code.co_name in names and _is_users(frame) for frame in running_frames())


def locals_of(frame: types.FrameType) -> dict[str, object]:
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    snapshot = frame.f_locals
    found = dict(snapshot)
    # Before 3.13 that left a copy on the frame, which would keep deleted tensors alive. It must
    # stay if the job holds it too, or if a debugger is about to write it back to the frame.
    if type(snapshot) is dict and sys.getrefcount(snapshot) <= 3 and not _debugged(frame):
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return found


def _debugged(frame: types.FrameType) -> bool:
    hooks = (frame.f_trace, sys.gettrace(), sys.getprofile(), threading.getprofile())
    return any(is_a(hook, (types.FunctionType, types.MethodType)) for hook in hooks)


def _is_users(frame: types.FrameType) -> bool:
    return is_user_file(frame.f_code.co_filename)


def _frame_root(frame: types.FrameType, *, in_library: bool) -> Root:
    scope = getattr(frame.f_code, "co_qualname", frame.f_code.co_name)
    return Root(locals_of(frame), scope=scope, in_library=in_library)


def _variables(namespace: dict[str, Any]) -> dict[str, object]:
    copy = dict.copy(namespace)
    names = [
        name
        for name in copy
        if type(name) is str and not name.startswith("__") and name not in _SHELL_NAMES
    ]
    # Public names first: a notebook's `Out` is also its `_oh`.
    return {name: copy[name] for name in sorted(names, key=lambda name: name.startswith("_"))}
