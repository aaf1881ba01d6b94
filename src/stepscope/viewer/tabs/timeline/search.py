"""Steps through the events whose names match, in order of time."""

from __future__ import annotations

import numpy as np

from stepscope.viewer.query import Query
from stepscope.viewer.tabs.timeline.events import events_of


def find_neighbours(query: Query) -> object:
    """The matches around the selected event or, without one, around the start of the view."""
    events = events_of(query.card)
    matches = events.by_time[events.labels_matching(query)[events.label[events.by_time]]]
    if not len(matches):
        return {"total": 0}
    chosen = query.integer("event", -1)
    if len(places := np.flatnonzero(matches == chosen)):
        position, before, after = places[0] + 1, places[0] - 1, places[0] + 1
    else:
        moment = events.starts[chosen] if 0 <= chosen < len(events) else query.window[0]
        after = np.searchsorted(events.starts[matches], moment)
        position, before = None, after - 1
    return {
        "total": len(matches),
        "position": position,
        "previous": events.outline(int(matches[before])),
        "next": events.outline(int(matches[after % len(matches)])),
    }
