"""Python stacks: cheap to note, and turned into text only for a call that is recorded."""

from __future__ import annotations

import linecache
import os
import sys
from types import CodeType, FrameType

Stack = list[tuple[CodeType, int]]

_OWN_PACKAGES = ("stepscope", "msprobe")


def here() -> Stack:
    """Innermost first. It keeps no frame, and so no tensor, alive."""
    stack = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        # Not f_lineno, which searches the code's line table each time.
        stack.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return stack


def as_text(stack: Stack) -> list[str]:
    """The frames as stack.json holds them, without the checker's own."""
    files = [getattr(sys.modules.get(name), "__file__", None) for name in _OWN_PACKAGES]
    own = tuple(os.path.dirname(file) + os.sep for file in files if file)
    frames = []
    for code, offset in stack:
        path = code.co_filename
        if not path.startswith(own):
            lines = (line for start, end, line in code.co_lines() if start <= offset < end)
            line = next(lines, None) or code.co_firstlineno
            source = linecache.getline(path, line).strip()
            frames.append(f"File {path}, line {line}, in {code.co_name}, \n {source}")
    return frames
