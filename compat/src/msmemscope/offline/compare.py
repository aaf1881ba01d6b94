"""`msmemscope --compare`: upstream's table of aligned launches, then what stepscope sees."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from msmemscope.offline.dumps import KERNEL_FALLBACK
from msmemscope.offline.finish import shown
from msmemscope.offline.sequences import Input, Launch, Sequences, from_dumps, from_runs
from msmemscope.settings import Settings, UsageError
from msmemscope.tree import Tree, link, open_private, say, stamps_from
from stepscope.analysis import comparison
from stepscope.analysis.memory.alignment import align
from stepscope.report.comparison import print_comparison
from stepscope.report.console import make_console

_HEADER = """\
,,,Base,Compare
Event,Name,Device Id,Allocated Memory(byte),Allocated Memory(byte),Diff Memory(byte)
"""


def compare(base_path: Path, other_path: Path, settings: Settings) -> None:
    base, other = Input.find(base_path), Input.find(other_path)
    runs = base.recorded(), other.recorded()
    if all(runs):
        if "kernel" in settings.levels:
            say(KERNEL_FALLBACK)
        sides = from_runs(runs[0], base.devices), from_runs(runs[1], other.devices)
    else:
        sides = _of_dumps(base, other, settings.levels)
    if not any(sides):
        raise UsageError(
            "Memory comparison failed! Neither input has launches at this level. Record them "
            "with --events=alloc,free,launch, or use `stepscope compare`, which needs none."
        )
    path = _write(*sides, settings)
    if all(runs):
        first = comparison.Side(str(base_path), runs[0][0])
        second = comparison.Side(str(other_path), runs[1][0])
        print_comparison(make_console(), comparison.compare(first, second))
    print(f"The comparison is in {shown(path)}")


def _of_dumps(base: Input, other: Input, levels: frozenset[str]) -> tuple[Sequences, Sequences]:
    sides = from_dumps(base.dumps, levels), from_dumps(other.dumps, levels)
    if any(sides) or "op" in levels:
        return sides
    say(KERNEL_FALLBACK)
    return _of_dumps(base, other, frozenset({"op"}))


def _write(base: Sequences, other: Sequences, settings: Settings) -> Path:
    """Into the folder that the manual names, with a link from the one that upstream uses."""
    tree = Tree.create(settings)
    folder = tree.root.parent / "compare"
    folder.mkdir(exist_ok=True)
    link(tree.root / "compare", folder)
    tree.save()
    paths = (folder / f"memory_compare_{stamp}.csv" for stamp in stamps_from(tree.stamp))
    path = next(path for path in paths if not path.exists())
    with open_private(path, "x") as file:
        file.write(_HEADER)
        writer = csv.writer(file, lineterminator="\n")
        for device in sorted(base.keys() | other.keys(), key=lambda text: (len(text), text)):
            for before, after in _paired(base.get(device, []), other.get(device, [])):
                event, name, _ = next(launch for launch in (before, after) if launch)
                sizes = [launch.size if launch else "N/A" for launch in (before, after)]
                change = (after.size if after else 0) - (before.size if before else 0)
                writer.writerow([event, name, device, *sizes, change])
    tree.log("info", f"wrote {path}")
    return path


def _paired(a: list[Launch], b: list[Launch]) -> Iterator[tuple[Launch | None, Launch | None]]:
    codes: dict[str, int] = {}
    coded = [
        np.array([codes.setdefault(launch.name, len(codes)) for launch in side], np.int64)
        for side in (a, b)
    ]
    in_a, in_b = align(coded[0], coded[1])
    done_a = done_b = 0
    for i, j in zip([*in_a.tolist(), len(a)], [*in_b.tolist(), len(b)], strict=True):
        yield from ((launch, None) for launch in a[done_a:i])
        yield from ((None, launch) for launch in b[done_b:j])
        if i < len(a):
            yield a[i], b[j]
        done_a, done_b = i + 1, j + 1
