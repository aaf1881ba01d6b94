"""Names in a kernel dump: `rank_<R>/<net>/<graph>/<iteration>/`, and `rank_<R>/graphs/`."""

from __future__ import annotations

import os
import re
from pathlib import Path

from stepscope.importers.copies import usual_name

TENSOR_FILE = re.compile(
    r"(?P<operator>\w+)\.(?P<name>.+)\.\d+\.\d+\.(?P<time>\d+)\."
    r"(?P<side>input|output)\.(?P<slot>\d+)\.\w+(?:\.(?P<dtype>\w+))?\.npy"
)
GRAPH_FILE = re.compile(r"ms_output_trace_code_graph_\d+\.ir")

_RANK = re.compile(r"rank_(\d{1,9})")


def rank_folder(file: Path) -> Path:
    parents = Path(os.path.abspath(file)).parents
    levels = next((n for n, p in enumerate(parents[:4]) if _RANK.fullmatch(usual_name(p.name))), 0)
    return file.parents[levels] if levels < len(file.parents) else parents[levels]


def rank_of(folder: Path) -> int:
    match = _RANK.fullmatch(usual_name(os.path.basename(os.path.abspath(folder))))
    return int(match[1]) if match else 0


def graph_and_iteration(file: Path) -> tuple[str, int | None]:
    folder = Path(os.path.abspath(file)).parent
    graph, iteration = usual_name(folder.parent.name), usual_name(folder.name)
    return graph, int(iteration) if re.fullmatch(r"\d{1,9}", iteration) else None


def graph_file(rank: Path, graph: str) -> Path:
    return rank / "graphs" / f"ms_output_trace_code_graph_{graph}.ir"
