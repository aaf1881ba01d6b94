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
    "self_ns": "Self (ns)",
    "share": "Self as a share of the range",
    "mean_ns": "Mean (ns)",
    "max_ns": "Max (ns)",
}


def show_statistics(query: Query) -> object:
    events, (start, end) = events_of(query.card), query.window
    inside = np.flatnonzero((events.starts <= end) & (events.ends >= start))
    labels, parents = events.label[inside], events.parents[inside]
    times = np.minimum(events.ends[inside], end) - np.maximum(events.starts[inside], start)
    totals, nested, longest = np.zeros((3, len(events.labels)), np.int64)
    np.add.at(totals, labels, times)
    np.add.at(nested, events.label[parents[parents >= 0]], times[parents >= 0])
    np.maximum.at(longest, labels, times)
    calls = np.bincount(labels, minlength=len(totals))
    if query.text("search"):
        calls *= events.labels_matching(query)
    run = query.card.run
    run.register(
        "in_range",
        {
            "family": events.labels["family"],
            "kind": events.labels["kind"],
            "calls": calls,
            "total": totals,
            "own": np.maximum(totals - nested, 0),
            "longest": longest,
        },
    )
    return table_reply(
        query,
        run,
        f"""SELECT family AS name, kind, sum(calls) AS calls, sum(total) AS total_ns,
            sum(own) AS self_ns, sum(own) / {end - start} AS share,
            round(sum(total) / sum(calls))::BIGINT AS mean_ns, max(longest) AS max_ns
        FROM in_range WHERE calls > 0 GROUP BY family, kind""",
        name="range_statistics",
        columns=_COLUMNS,
        order="self_ns DESC, name, kind",
    )
