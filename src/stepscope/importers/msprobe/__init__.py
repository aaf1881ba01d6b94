"""Imports msprobe's dumps, from PyTorch and MindSpore: one rank's steps are one process."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from stepscope.importers.copies import usual_name
from stepscope.importers.msprobe.layout import TENSOR_FOLDER, is_companion, rank_root, step_of
from stepscope.importers.sources import Advance, Candidate, Source
from stepscope.store.manifest import Process

_KEYS = [re.compile(rb'"%s"\s*:' % key) for key in (b"task", b"level", b"data")]
_DATA_FIRST = re.compile(
    rb'"data"\s*:\s*\{\s*"[^"]+\.(forward|backward)(\.\d+)?"\s*:'
)  # keys were sorted


def find(candidates: Sequence[Candidate]) -> list[Source]:
    dumps = [one.path for one in candidates if _is_dump(one)]
    if not dumps:
        return []
    beside: defaultdict[Path, list[Path]] = defaultdict(list)
    for one in candidates:
        if is_companion(one.path):
            beside[one.path.parent].append(one.path)
        elif one.path.parent.name == TENSOR_FOLDER:
            beside[one.path.parent.parent].append(one.path)
    ranks: defaultdict[tuple[Path, str], list[Path]] = defaultdict(list)
    taken: set[tuple[Path, str, int | None]] = set()
    for dump in sorted(dumps, key=lambda dump: len(str(dump))):  # originals before their copies
        root, name, step = rank_root(dump), usual_name(dump.name), step_of(dump)
        if (root, name, step) in taken:  # a second dump of this step is of another job
            name = str(dump)
        taken.add((root, name, step))
        ranks[root, name] += [dump, *beside.pop(dump.parent, [])]
    return [
        Source(root if name == "dump.json" else files[0], tuple(files))
        for (root, name), files in sorted(ranks.items())
    ]


def _is_dump(one: Candidate) -> bool:
    if one.path.parent.name == TENSOR_FOLDER or is_companion(one.path):
        return False
    header = one.json_head[:8192]
    if not header.startswith(b"{"):
        return False
    return all(key.search(header) for key in _KEYS) or bool(_DATA_FIRST.search(header))


def load(source: Source, folder: Path, advance: Advance) -> list[Process]:
    from stepscope.importers.msprobe.process import import_rank

    return [import_rank(source, folder, advance)]
