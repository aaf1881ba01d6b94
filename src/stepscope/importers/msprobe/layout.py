"""Where a dump's files lie: `<dump_path>/step<N>/rank<R>/dump.json`, and the rest beside it."""

from __future__ import annotations

import os
import re
from pathlib import Path

from stepscope.importers.copies import usual_name

TENSOR_FOLDER = "dump_tensor_data"
COMPANIONS = ("stack.json", "construct.json")

_STEP = re.compile(r"step(\d{1,9})")
_RANK = re.compile(r"rank(\d{1,9})")


def _step(folder: Path) -> re.Match[str] | None:
    return _STEP.fullmatch(usual_name(folder.name))


def is_companion(file: Path) -> bool:
    return usual_name(file.name) in COMPANIONS


def companion(dump: Path, name: str) -> Path:
    """Downloads are numbered together: `dump (1).json` belongs with `stack (1).json`."""
    twin = re.sub("^dump", name.removesuffix(".json"), dump.name.lower())
    found = sorted(file for file in dump.parent.iterdir() if usual_name(file.name) == name)
    preferred = (file for wanted in (twin, name) for file in found if file.name.lower() == wanted)
    return next(preferred, found[0] if len(found) == 1 else dump.with_name(name))


def step_of(dump: Path) -> int | None:
    folder = Path(os.path.abspath(dump)).parent
    match = _step(folder.parent) or _step(folder)
    return int(match[1]) if match else None


def rank_of(dump: Path) -> int | None:
    match = _RANK.fullmatch(usual_name(Path(os.path.abspath(dump)).parent.name))
    return int(match[1]) if match else None


def rank_root(dump: Path) -> Path:
    """The same for all the steps of one rank: its folder's path with the step left out."""
    folder = dump.parent
    if _step(folder.parent):
        return folder.parent.parent / folder.name
    return folder.parent if _step(folder) else folder


def tensor_file(dump: Path, data_name: object, opened: Path) -> str | None:
    """Relative to `opened`. The dump's own `dump_data_dir` is a path on another machine."""
    if not isinstance(data_name, str) or re.search(r"[/\\\0]", data_name):
        return None
    folder = dump.parent / TENSOR_FOLDER
    file = (folder if folder.is_dir() else companion(dump, TENSOR_FOLDER)) / data_name
    if not os.path.isfile(file) or not file.resolve().is_relative_to(dump.parent.resolve()):
        return None
    return file.relative_to(opened).as_posix()
