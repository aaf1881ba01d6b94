"""The named ranges that shade the chart."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepscope.viewer.opened import Card
from stepscope.viewer.query import Query

_MOST_RANGES = 200
_LEAST_PIXELS = 3
_RANGES = """SELECT coalesce(name, '') AS name, start_ns - $origin AS start,
    coalesce(end_ns - $origin, $duration) AS stop
FROM (
    SELECT name, start_ns, end_ns FROM operators
    WHERE kind = 'range' AND name NOT LIKE 'ProfilerStep#%'
    UNION SELECT a.name, a.time_ns, b.time_ns FROM (FROM markers WHERE action = 'start') AS a
    LEFT JOIN (FROM markers WHERE action = 'end') AS b USING ("range")
    UNION SELECT a.name, a.time_ns, b.time_ns FROM (FROM label_events WHERE action = 'enter') AS a
    ASOF LEFT JOIN (FROM label_events WHERE action = 'exit') AS b
        ON a.thread = b.thread AND a.name = b.name AND a.time_ns <= b.time_ns
) WHERE start_ns NOT NULL ORDER BY stop - start DESC, start"""


def _ranges(card: Card) -> dict[str, NDArray[Any]]:
    given = {"origin": card.origin_ns, "duration": card.duration_ns}
    return card.cached("memory ranges", lambda: card.run.arrays(_RANGES, **given))


def list_ranges(query: Query) -> object:
    """The longest in view that are wide enough to see, and how many are in view."""
    ranges, (start, end) = _ranges(query.card), query.window
    inside = np.flatnonzero((ranges["start"] < end) & (ranges["stop"] > start))
    rows = inside[:_MOST_RANGES]
    widths = ranges["stop"][rows] - ranges["start"][rows]
    rows = rows[widths >= (end - start) / query.pixels * _LEAST_PIXELS]
    return {
        "ranges": [{key: values[row] for key, values in ranges.items()} for row in rows],
        "total": len(inside),
    }
