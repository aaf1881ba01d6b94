"""What is drawn: the events in view, with those narrower than a pixel merged, and the arrows."""

from __future__ import annotations

import re

import numpy as np

from stepscope.store.tables import Ints
from stepscope.viewer.query import Query
from stepscope.viewer.tabs.timeline.events import Events, events_of

MOST_ARROWS = 150
_MOST_ROWS = 200
_WIDEST_MERGE_PIXELS = 16  # so that a merged box's count still says where the events are
_LONGEST_LABEL = 200


def show_boxes(query: Query) -> object:
    """`rows` lists those on screen. A box is `counts` events from `events` on."""
    events, (start, end) = events_of(query.card), query.window
    matches = np.zeros(0, np.int64)
    if query.text("search"):
        matches = np.flatnonzero(events.labels_matching(query)[events.label])
    edges = np.linspace(start, end + 1, query.pixels + 1).astype(np.int64)
    wanted = [int(row) for row in re.findall(r"[0-9]{1,9}", query.text("rows"))[:_MOST_ROWS]]
    rows = {
        row: _boxes(events, row, edges, matches)
        for row in wanted
        if row < len(events.row_bounds) - 1
    }
    used = np.unique(np.concatenate([matches[:0], *(row["labels"] for row in rows.values())]))
    labels = events.labels.take(used).to_pylist()

    tasks = events.tasks[events.callers[events.tasks] >= 0]
    arrow_ends = np.stack([events.starts[tasks], _launch_times(events, tasks)])
    tasks = tasks[((start <= arrow_ends) & (arrow_ends <= end)).any(axis=0)]
    return {
        "rows": rows,
        "labels": {
            number: {"name": label["name"][:_LONGEST_LABEL], "kind": label["kind"]}
            for number, label in zip(used.tolist(), labels, strict=True)
        },
        "in_view": np.count_nonzero((events.starts <= end) & (events.drawn_ends >= start)),
        "launches": len(tasks),
        "arrows": arrows(events, tasks) if len(tasks) <= MOST_ARROWS else [],
    }


def arrows(events: Events, tasks: Ints) -> list[list[int]]:
    """Each is the row and time of a launch, and then those of its task."""
    tasks = tasks[events.callers[tasks] >= 0][:MOST_ARROWS]
    launch = events.rows_of(events.callers[tasks]), _launch_times(events, tasks)
    ends: list[list[int]] = np.column_stack(
        [*launch, events.rows_of(tasks), events.starts[tasks]]
    ).tolist()
    return ends


def _launch_times(events: Events, tasks: Ints) -> Ints:
    callers = events.callers[tasks]
    return np.clip(events.launches[tasks], events.starts[callers], events.ends[callers])


def _boxes(events: Events, row: int, edges: Ints, matches: Ints) -> dict[str, Ints]:
    """The work grows with the pixels, and only by a logarithm with the events."""
    low, high = events.row_bounds[row : row + 2]
    starts, ends = events.starts, events.drawn_ends
    pixel = (edges[-1] - edges[0]) / (len(edges) - 1)
    cuts = low + np.searchsorted(starts[low:high], edges)
    # As events in a row do not overlap, only the last one to start in a pixel can outgrow it.
    reaching = cuts[cuts > low] - 1
    reaching = reaching[ends[reaching] >= edges[0]]
    wide = reaching[ends[reaching] - starts[reaching] >= pixel]
    cuts = np.unique(np.concatenate([cuts, wide, reaching[:1][reaching[:1] < cuts[0]]]))
    first, after = cuts[:-1], cuts[1:]

    hits = np.searchsorted(matches, after) - np.searchsorted(matches, first)
    is_wide, kinds = np.isin(first, wide), events.kinds[events.label[first]]
    stretch = (starts[first] - edges[0]) // (pixel * _WIDEST_MERGE_PIXELS)
    opens = np.ones(len(first), bool)
    opens[1:] = is_wide[1:] | is_wide[:-1] | (starts[first[1:]] - ends[after[:-1] - 1] >= pixel)
    for trait in (kinds, hits > 0, stretch):
        opens[1:] |= trait[1:] != trait[:-1]
    first, after = first[opens], after[np.roll(opens, -1)]
    return {
        "events": first,
        "counts": after - first,
        "starts": starts[first],
        "ends": events.ends[after - 1],
        "labels": events.label[first],
        "hits": np.searchsorted(matches, after) - np.searchsorted(matches, first),
    }
