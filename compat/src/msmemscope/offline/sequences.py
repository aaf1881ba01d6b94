"""The two sides of `--compare`: each device's sequence of launches, with their figures."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msmemscope.dump_files import Row, read_rows
from msmemscope.offline.windows import asked_windows
from msmemscope.settings import UsageError
from msmemscope.tree import TREE_PATTERN, Tree, device_id, run_in
from stepscope.store.manifest import is_run
from stepscope.store.run import Run, open_run

_POOLS = ("PTA", "MINDSPORE", "ATB")


class Launch(NamedTuple):
    event: str
    name: str
    size: int


Sequences = dict[str, list[Launch]]  # by the device's id


@dataclass(frozen=True)
class Input:
    path: Path
    dumps: list[Path]
    tree: Tree | None  # where stepscope's own recording is at hand

    @classmethod
    def find(cls, path: Path) -> Input:
        """A dump, a job's tree, or an output folder, of whose trees the newest counts."""
        if not path.exists():
            raise UsageError(f"there is no {path}. Check --input-path.")
        if path.is_dir():
            trees = [tree for tree in path.glob(TREE_PATTERN) if any(tree.glob("device_*"))]
            root = max(trees, key=lambda tree: tree.name.split("_")[2], default=path)
            dumps = sorted(p for p in root.rglob("*_dump_*") if p.suffix in (".csv", ".db"))
        else:
            root, dumps = path.absolute().parent.parent.parent, [path]
        tree = Tree.open(root.absolute()) if is_run(run_in(root)) else None
        if not dumps:
            raise UsageError(f"{path} holds no dump. Give the output folder of a job, or a dump.")
        return cls(path, dumps, tree)

    def recorded(self) -> list[Run]:
        """Each process that wrote these dumps, during the windows that they cover."""
        if not self.tree:
            return []
        pids = {row.pid for dump in self.dumps if (row := next(read_rows(dump), None))}
        return [
            one.during(*asked_windows(one, self.tree.settings))
            for one in open_run(self.tree.run).each_process()
            if str(one.process.pid) in pids
        ]

    @property
    def devices(self) -> set[str]:
        return {dump.absolute().parent.parent.name.removeprefix("device_") for dump in self.dumps}


def from_dumps(dumps: list[Path], levels: frozenset[str]) -> Sequences:
    """Upstream's figure: the size in the first pool event after the launch."""
    kinds = {"op": ("ATEN_END", "ATB_END"), "kernel": ("KERNEL_LAUNCH",)}
    wanted = {kind for level in levels for kind in kinds[level]}
    devices: defaultdict[str, list[Row]] = defaultdict(list)
    for dump in dumps:
        for row in read_rows(dump):
            is_change = row.event in ("MALLOC", "FREE") and row.type in _POOLS
            if row.device not in ("N/A", "host") and (is_change or row.type in wanted):
                devices[row.device].append(row)
    sequences = {}
    for device, rows in devices.items():
        size, launches = 0, []
        for row in sorted(rows, key=lambda row: (row.time, row.place), reverse=True):
            if row.type in wanted:
                launches.append(Launch(row.event, row.name, size))
            else:
                size = row.size
        if launches:
            sequences[device] = launches[::-1]
    return sequences


def from_runs(runs: list[Run], devices: set[str]) -> Sequences:
    """Each operator's own allocations."""
    sequences: Sequences = defaultdict(list)
    for run in runs:
        for (device,) in run.rows("SELECT DISTINCT device FROM blocks ORDER BY 1"):
            if device_id(device) not in devices:
                continue
            rows = run.rows(
                """WITH calls AS (FROM operators WHERE is_primary),
                    own AS (SELECT c.op, sum(size_bytes) AS size
                        FROM (FROM blocks WHERE device = $device) b
                            ASOF JOIN calls c ON b.thread = c.thread AND alloc_ns >= start_ns
                        WHERE alloc_ns <= coalesce(end_ns, alloc_ns) GROUP BY 1)
                SELECT concat('torch._ops.', replace(name, '::', '.'), '.',
                              coalesce(nullif(overload, ''), 'default')), coalesce(size, 0)
                FROM calls LEFT JOIN own USING (op) ORDER BY start_ns, op""",
                device=device,
            )
            sequences[device_id(device)] += [Launch("OP_LAUNCH", *row) for row in rows]
    return {device: launches for device, launches in sequences.items() if launches}
