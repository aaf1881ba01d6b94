"""Shows a notebook's frames as its author wrote them: `In[3]:2`, with magics as they were typed."""

from __future__ import annotations

import ast
import functools
import re

from stepscope.store.stacks import Frame

# IPython rewrites `%name line`, and `%%name line` with its body, into one such call.
_MAGIC = re.compile(r"(.*?)get_ipython\(\)\.run_(?:cell|line)_magic(\(.*\))")
_TIMED = ("<timed exec>", "<timed eval>")  # the files of the code that %%time runs


def as_written(frames: list[Frame], names: dict[str, str]) -> list[Frame]:
    """`frames` are innermost first. `names` gives each cell's name by its made-up file."""
    written = []
    timed_line = None
    for frame in frames:
        # A function with such a file may be from another timed cell.
        if frame.file in _TIMED and frame.function == "<module>":
            timed_line = frame.line
        elif frame.file in names:
            line, code = _restore(frame.line, frame.code, timed_line)
            frame, timed_line = Frame(names[frame.file], line, frame.function, code), None
        written.append(frame)
    return written


@functools.lru_cache(maxsize=1024)
def _restore(
    line: int | None, code: str | None, timed_line: int | None
) -> tuple[int | None, str | None]:
    if not (magic := _MAGIC.fullmatch(code or "")):
        return line, code
    try:
        name, arguments, *body = map(str, ast.literal_eval(magic[2]))
    except (SyntaxError, TypeError, ValueError):
        return line, code
    lines = "".join(body).splitlines()
    # Before it runs the body, IPython drops its leading blank lines.
    blank = next((index for index, text in enumerate(lines) if text.strip()), 0)
    if timed_line and 0 < blank + timed_line <= len(lines):
        return 1 + blank + timed_line, lines[blank + timed_line - 1].strip()
    return line, f"{magic[1]}{'%%' if body else '%'}{name} {arguments}".strip()
