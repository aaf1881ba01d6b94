"""Totals of the events in view. An event that crosses an edge counts only its part within."""

from __future__ import annotations

import numpy as np

from stepscope.viewer.paging import table_reply
from stepscope.viewer.query import Query
from stepscope.viewer.tabs.timeline.events import events_of

_COLUMNS = {
    "name": "Name",
    "kind": "Kind",
    "calls": "Calls",
    "total_ns": "Time in range (ns)",
    "share": "Share of range",
    "mean_ns": "Mean (ns)",
    "max_ns": "Max (ns)",
}


def show_statistics(query: Query) -> object:
    events, (start, end) = events_of(query.card), query.window
    inside = (events.starts <= end) & (events.ends >= start)
    if query.text("search"):
        inside &= events.labels_matching(query)[events.label]
    labels = events.label[inside]
    times = np.minimum(events.ends[inside], end) - np.maximum(events.starts[inside], start)
    totals, longest = np.zeros((2, len(events.labels)), np.int64)
    np.add.at(totals, labels, times)
    np.maximum.at(longest, labels, times)
    run = query.card.run
    run.register(
        "in_range",
        {
            "family": events.labels["family"],
            "kind": events.labels["kind"],
            "calls": np.bincount(labels, minlength=len(totals)),
            "total": totals,
            "longest": longest,
        },
    )
    return table_reply(
        query,
        run,
        f"""SELECT family AS name, kind, sum(calls) AS calls, sum(total) AS total_ns,
            sum(total) / {end - start} AS share, round(sum(total) / sum(calls))::BIGINT AS mean_ns,
            max(longest) AS max_ns
        FROM in_range WHERE calls > 0 GROUP BY family, kind""",
        name="range_statistics",
        columns=_COLUMNS,
        order="total_ns DESC, name, kind",
    )
