"""Imports the kernel dump of MindSpore's static graphs: one rank's folder is one process."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from stepscope.importers.copies import original_name
from stepscope.importers.kernel_dump.layout import GRAPH_FILE, TENSOR_FILE, rank_folder
from stepscope.importers.sources import Advance, Candidate, Source
from stepscope.store.manifest import Process


def find(candidates: Sequence[Candidate]) -> list[Source]:
    """By name, because an array's file says nothing else about where it came from."""
    ranks: defaultdict[Path, list[Path]] = defaultdict(list)
    for one in candidates:
        name = original_name(one.path.name)
        if TENSOR_FILE.fullmatch(name) or GRAPH_FILE.fullmatch(name):
            ranks[rank_folder(one.path)].append(one.path)
    return [Source(root, tuple(files)) for root, files in ranks.items()]


def load(source: Source, folder: Path, advance: Advance) -> list[Process]:
    from stepscope.importers.kernel_dump.process import import_kernels

    return [import_kernels(source, folder, advance)]
