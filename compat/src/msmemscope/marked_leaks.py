"""`check_leaks`: what is allocated between two marks and not freed by a third."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from msmemscope.dump_files import Row, read_rows

MIB = 1 << 20


def banner(device: str) -> str:
    return f"====== ERROR: Detected memory leaks on device {device} ======"


def summary(sizes: list[int]) -> str:
    return f"====== SUMMARY: {sum(sizes) / MIB:g} Mb(s) leaked in {len(sizes)} allocation(s) ======"


def leaks_between_marks(path: Path, mark: str, first: int) -> Iterator[str]:
    """The lines to print. Ids count per process, so processes are judged apart."""
    processes: defaultdict[str, list[Row]] = defaultdict(list)
    for row in read_rows(path):
        is_mark = (row.event, row.type, row.name) == ("MSTX", "Mark", mark)
        if is_mark or (row.event in ("MALLOC", "FREE") and not row.is_shadow):
            processes[row.pid].append(row)
    if not processes:
        yield f"ERROR: {path} has no allocations and no marks named {mark!r}."
    for rows in processes.values():
        rows.sort(key=lambda row: row.id)
        for device in sorted({row.device for row in rows} - {"N/A"}):
            # Old dumps give no device for the driver's frees.
            yield from _judge([r for r in rows if r.device in (device, "N/A")], device, mark, first)


def _judge(rows: list[Row], device: str, mark: str, first: int) -> Iterator[str]:
    marks = [row.id for row in rows if row.event == "MSTX"]
    if len(marks) < first + 3:
        yield (
            f"ERROR: device {device} has {len(marks)} marks named {mark!r}, "
            f"and start_index={first} needs {first + 3}."
        )
        return
    opens, closes, deadline = marks[first : first + 3]
    # The driver's rows contain the pools', so only one of the two layers is judged.
    has_driver = any(row.type == "HAL" for row in rows)
    live: dict[str, Row] = {}
    for row in rows:
        if opens < row.id < deadline and (row.type == "HAL") == has_driver:
            if row.event == "FREE":
                live.pop(row.pointer, None)
            elif row.event == "MALLOC" and row.id < closes:
                live[row.pointer] = row
    if not live:
        yield f"No {'hal ' * has_driver}memory leaks detected on device {device}."
        return
    yield banner(device)
    layer = "Hal memory" if has_driver else "Pytorch Caching memory pool"
    for row in live.values():
        yield (
            f"Direct {layer} leak of {row.size / MIB:.6f} Mb(s) at {row.pointer} in Index {row.id}."
        )
    yield summary([row.size for row in live.values()])
