"""The call chart above the blocks: a thread's Python calls or, without any, its operators."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from stepscope.store.tables import Ints
from stepscope.viewer.opened import Card
from stepscope.viewer.query import Query

_PYTHON = "(FROM spans WHERE kind = 'python')"
_MOST_LEVELS = 24
_NAMED_LEVELS = 5  # the page draws the others thin
_MOST_THREADS = 100
_LEAST_PIXELS = 3


@dataclass(frozen=True)
class _Calls:
    start: Ints  # rising
    end: Ints
    depth: Ints
    name: pa.ChunkedArray


def show_calls(query: Query) -> object:
    card, (start, end), width = query.card, query.window, query.pixels
    threads = card.cached("call threads", lambda: _threads(card))
    if not threads:
        return {"threads": [], "calls": []}
    thread = query.integer("thread", -1)
    thread = thread if thread in threads else next(iter(threads))
    calls = card.cached(("calls", thread), lambda: _read(card, thread, threads[thread]))

    at = np.flatnonzero(calls.end[: np.searchsorted(calls.start, end)] > start)
    # The outer calls around the whole view say least, so they give way to deeper ones.
    around = (calls.start[at] <= start) & (calls.end[at] >= end)
    spare = max(calls.depth[at].max(initial=0) + 1 - _NAMED_LEVELS, 0)
    level = calls.depth[at] - min(calls.depth[at[around]].max(initial=0), spare)
    kept = (level >= 0) & (level < _MOST_LEVELS)
    at, level = at[kept], level[kept]
    scale = width / (end - start)
    wide = (calls.end[at] - calls.start[at]) * scale >= _LEAST_PIXELS
    busy = np.zeros((_MOST_LEVELS, width + 2), np.int8)
    pixel = np.clip((calls.start[at[~wide]] - start) * scale, 0, width - 1).astype(np.int64)
    busy[level[~wide], pixel + 1] = 1
    levels, edges = np.nonzero(np.diff(busy))
    times = start + edges / scale
    at = at[wide]
    names = calls.name.take(at).to_pylist()
    return {
        "threads": [{"thread": one, "is_python": is_python} for one, is_python in threads.items()],
        "thread": thread,
        "calls": list(zip(level[wide], calls.start[at], calls.end[at], names, strict=True)),
        "merged": list(zip(levels[::2], times[::2].round(), times[1::2].round(), strict=True)),
        "hidden": len(kept) - len(at),
    }


def _threads(card: Card) -> dict[int, bool]:
    """Whether each has Python calls. Those that do come first, and then the busiest."""
    rows = card.run.rows(
        f"""SELECT thread, bool_or(is_python) AS is_python FROM (
            SELECT thread, true AS is_python FROM {_PYTHON}
            UNION ALL SELECT thread, false FROM operators
        ) WHERE thread NOT NULL GROUP BY thread
        ORDER BY 2 DESC, count(*) DESC, thread LIMIT {_MOST_THREADS}"""
    )
    return {row.thread: row.is_python for row in rows}


def _read(card: Card, thread: int, is_python: bool) -> _Calls:
    table = card.run.arrow(
        f"""SELECT start_ns - $origin AS since,
            greatest(coalesce(end_ns - $origin, $duration), since + 1) AS until, name
        FROM {_PYTHON if is_python else "operators"} WHERE thread = $thread AND start_ns NOT NULL
        ORDER BY since, until DESC""",
        origin=card.origin_ns,
        duration=card.duration_ns,
        thread=thread,
    )
    start, end = table["since"].to_numpy(), table["until"].to_numpy()
    depth = np.arange(len(start)) - np.searchsorted(np.sort(end), start, "right")
    return _Calls(start, end, depth, table["name"])
