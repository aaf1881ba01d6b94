"""The stretches of a recording that the user asked for, by `start()`, `stop()` and `--steps`."""

from __future__ import annotations

from msmemscope.job.mstx import STEP_RANGE
from msmemscope.settings import Settings
from stepscope.store.run import Run
from stepscope.store.tables import Window

_NEVER = 1 << 62


def asked_windows(run: Run, settings: Settings) -> list[Window]:
    opened = _opened(run, settings)
    if not settings.steps:
        return opened
    steps = step_windows(run)
    overlaps = [
        (max(steps[step][0], opens), min(steps[step][1], closes))
        for step in settings.steps
        if step in steps
        for opens, closes in opened
    ]
    return [(opens, closes) for opens, closes in overlaps if opens < closes]


def step_windows(run: Run) -> dict[int, Window]:
    """The job's mstx ranges, which leave out what lies between them, or else its steps."""
    ranges = run.rows(
        """SELECT min(time_ns) AS start_ns, max(time_ns) FILTER (action = 'end') AS end_ns
        FROM markers WHERE action IN ('start', 'end') GROUP BY "range"
        HAVING bool_or(action = 'start' AND name = $name) ORDER BY 1""",
        name=STEP_RANGE,
    )
    if ranges:
        return {n: (row.start_ns, row.end_ns or _NEVER) for n, row in enumerate(ranges, 1)}
    return {row.step: (row.start_ns, row.end_ns) for row in run.rows("FROM steps")}


def _opened(run: Run, settings: Settings) -> list[Window]:
    windows: list[Window] = []
    edges = run.rows("FROM markers WHERE action IN ('open', 'close') ORDER BY time_ns")
    for edge in edges:
        if edge.action == "open":
            windows.append((edge.time_ns, _NEVER))
        else:  # a forked process inherits an open window
            windows.append((windows.pop()[0] if windows else 0, edge.time_ns))
    return windows if edges or settings.deferred else [(0, _NEVER)]
