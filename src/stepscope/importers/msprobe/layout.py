"""Where a dump's files lie: `<dump_path>/step<N>/rank<R>/dump.json`, and the rest beside it."""

from __future__ import annotations

import os
import re
from pathlib import Path

TENSOR_FOLDER = "dump_tensor_data"
COMPANIONS = ("stack.json", "construct.json")

_STEP = re.compile(r"step(\d{1,9})")
_RANK = re.compile(r"rank(\d{1,9})")


def step_of(dump: Path) -> int | None:
    folder = Path(os.path.abspath(dump)).parent
    match = _STEP.fullmatch(folder.parent.name) or _STEP.fullmatch(folder.name)
    return int(match[1]) if match else None


def rank_of(dump: Path) -> int | None:
    match = _RANK.fullmatch(Path(os.path.abspath(dump)).parent.name)
    return int(match[1]) if match else None


def rank_root(dump: Path) -> Path:
    """The same for all the steps of one rank: its folder's path with the step left out."""
    folder = dump.parent
    if _STEP.fullmatch(folder.parent.name):
        return folder.parent.parent / folder.name
    return folder.parent if _STEP.fullmatch(folder.name) else folder


def tensor_file(dump: Path, data_name: object, opened: Path) -> str | None:
    """Relative to `opened`. The dump's own `dump_data_dir` is a path on another machine."""
    if not isinstance(data_name, str) or re.search(r"[/\\\0]", data_name):
        return None
    file = dump.parent / TENSOR_FOLDER / data_name
    if not os.path.isfile(file) or not file.resolve().is_relative_to(dump.parent.resolve()):
        return None
    return file.relative_to(opened).as_posix()
