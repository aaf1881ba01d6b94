"""Recognises msMemScope's and msLeaks' files, and groups those of one output tree."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence, Set
from pathlib import Path

from stepscope.importers.copies import usual_name
from stepscope.importers.csv_files import headers
from stepscope.importers.memscope import databases
from stepscope.importers.sources import Candidate, Source

_DUMP_TABLE = re.compile(rb'CREATE TABLE\s+["`\[]?(memscope|leaks)_dump\b', re.IGNORECASE)


def is_dump_header(keys: Set[str]) -> bool:
    # Either will do, so that a column that was deleted is named.
    return {"event", "eventtype"} <= keys and bool(keys & {"attr", "ptr"})


def is_trace_header(keys: Set[str]) -> bool:
    return "funcinfo" in keys


def is_database(candidate: Candidate) -> bool:
    return candidate.head.startswith(b"SQLite format 3\0")


def is_trace(candidate: Candidate) -> bool:
    return not is_database(candidate) and any(map(is_trace_header, headers(candidate.head)))


def group(candidates: Sequence[Candidate]) -> list[Source]:
    trees: defaultdict[Path, list[Path]] = defaultdict(list)
    for candidate in filter(_is_dump, candidates):
        trees[_tree_of(candidate.path)].append(candidate.path)
    homes = {path.parent: root for root, paths in trees.items() for path in paths}
    for candidate in candidates:
        if candidate.path.parent in homes and is_trace(candidate):
            trees[homes[candidate.path.parent]].append(candidate.path)
    return [Source(root, tuple(paths)) for root, paths in trees.items()]


def _is_dump(candidate: Candidate) -> bool:
    if is_database(candidate):
        return bool(_DUMP_TABLE.search(candidate.head)) or databases.has_dump(candidate.path)
    return any(map(is_dump_header, headers(candidate.head)))


def _tree_of(path: Path) -> Path:
    """A process spreads its rows over `device_*/dump`. A file elsewhere stands alone."""
    device = path.parent.parent
    in_tree = usual_name(path.parent.name) == "dump" and device.name.lower().startswith("device_")
    return device.parent if in_tree else path
