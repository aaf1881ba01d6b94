"""The Timeline tab."""

from __future__ import annotations

from stepscope.viewer.query import Handler
from stepscope.viewer.tabs.timeline import boxes, details, events, search, statistics

ROUTES: dict[str, Handler] = {
    "timeline/tracks": events.list_tracks,
    "timeline/boxes": boxes.show_boxes,
    "timeline/event": details.show_event,
    "timeline/search": search.find_neighbours,
    "timeline/statistics": statistics.show_statistics,
}
