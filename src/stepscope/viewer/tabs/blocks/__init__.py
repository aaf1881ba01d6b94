"""The Blocks tab."""

from __future__ import annotations

from stepscope.viewer.query import Handler
from stepscope.viewer.tabs.blocks import bands, calls, details, flame, lists, moment, segments

ROUTES: dict[str, Handler] = {
    "blocks/bands": bands.show_bands,
    "blocks/calls": calls.show_calls,
    "blocks/block": details.show_block,
    "blocks/moment": moment.show_moment,
    "blocks/segments": segments.show_segments,
    "blocks/flame": flame.show_flame,
    "blocks/table": lists.list_blocks,
    "blocks/events": lists.list_events,
}
