"""Imports msprobe's dumps, from PyTorch and MindSpore: one rank's steps are one process."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from stepscope.importers.msprobe.layout import COMPANIONS, TENSOR_FOLDER, rank_root
from stepscope.importers.sources import Advance, Candidate, Source
from stepscope.store.manifest import Process

_KEYS = [re.compile(rb'"%s"\s*:' % key) for key in (b"task", b"level", b"data")]


def find(candidates: Sequence[Candidate]) -> list[Source]:
    dumps = [one.path for one in candidates if _is_dump(one)]
    if not dumps:
        return []
    beside: defaultdict[Path, list[Path]] = defaultdict(list)
    for one in candidates:
        if one.path.name in COMPANIONS:
            beside[one.path.parent].append(one.path)
        elif one.path.parent.name == TENSOR_FOLDER:
            beside[one.path.parent.parent].append(one.path)
    ranks: defaultdict[tuple[Path, str], list[Path]] = defaultdict(list)
    for dump in dumps:
        ranks[rank_root(dump), dump.name] += [dump, *beside.pop(dump.parent, [])]
    return [
        Source(root if name == "dump.json" else files[0], tuple(files))
        for (root, name), files in ranks.items()
    ]


def _is_dump(one: Candidate) -> bool:
    if one.path.parent.name == TENSOR_FOLDER or one.path.name in COMPANIONS:
        return False
    header = one.json_head[:8192]
    return header.startswith(b"{") and all(key.search(header) for key in _KEYS)


def load(source: Source, folder: Path, advance: Advance) -> list[Process]:
    from stepscope.importers.msprobe.process import import_rank

    return [import_rank(source, folder, advance)]
