"""Reads from the logs, while they are written, how far a job has come."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stepscope.log.folders import LOGS
from stepscope.log.layout import SEGMENT_PATTERN, Flag, Kind
from stepscope.store.incidents import Call, python_calls
from stepscope.store.log_reader import RECORD, Notes, Records

_TAIL_RECORDS = 32768  # more than the writer claims ahead of itself

# A job that is being torn down frees memory and returns from calls, which is no progress.
_NO_WORK = (Kind.UNFINISHED, Kind.HEADER, Kind.FREE, Kind.RELEASE, Kind.OPERATOR_END)


class Progress:
    """Compares each log only with its own past, so that hosts' clocks need not agree."""

    def __init__(self, run: Path) -> None:
        self._logs = run / LOGS
        self._newest: dict[str, int] = {}
        self.blind = False  # a recording has failed, so silence means nothing

    def advanced(self) -> bool:
        former = dict(self._newest)
        self.blind = any(self._logs.glob("failure-*.txt"))
        for log in self._logs.glob("*/"):
            for header, records in _tails(log):
                self.blind |= bool(header["detail"])
                work = ~np.isin(records["kind"], _NO_WORK) & (records["flags"] & Flag.OLDER == 0)
                if work.any():
                    self._newest[log.name] = int(records["time"][work][-1])
                break
        return self._newest != former


def _tails(log: Path, count: int = _TAIL_RECORDS) -> Iterator[tuple[np.void, Records]]:
    """Each segment's header and last records, newest segment first."""
    for path in sorted(log.glob(SEGMENT_PATTERN), reverse=True):
        with contextlib.suppress(OSError), path.open("rb") as file:
            total = os.fstat(file.fileno()).st_size // RECORD.itemsize
            for header in np.fromfile(file, RECORD, min(1, total)):
                file.seek(max(0, total - count) * RECORD.itemsize)
                yield header, np.fromfile(file, RECORD, min(count, total))


def marked_steps(log: Path) -> int | None:
    for _, records in _tails(log, 1 << 20):
        if len(marks := records["id"][records["kind"] == Kind.STEP]):
            return int(marks.max())
    return None


def last_stack(log: Path, cwd: str | None) -> list[Call]:
    for _, records in _tails(log):
        made = np.isin(records["kind"], (Kind.ALLOC, Kind.OPERATOR_BEGIN, Kind.STEP))
        for stack in records["stack"][made & (records["stack"] != 0)][-1:]:
            for _, frames in Notes(log).stacks({int(stack)}, cwd):
                return python_calls([(f.file, f.line, f.function or "") for f in frames], cwd)
    return []
