"""The memory plan of a static graph, whose axis is the node index."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stepscope.viewer.opened import Card
from stepscope.viewer.tabs.memory.listing import Listing, coded
from stepscope.viewer.tabs.memory.pools import Curve
from stepscope.viewer.tabs.memory.series import Series

_TO_THE_END = 2**32 - 1  # the vendor's last node of a block that the graph never frees


@dataclass(frozen=True)
class Plan:
    blocks: Listing
    curves: list[Curve]
    end: int  # the last node plus one


def graph_names(card: Card) -> list[str]:
    rows = card.run.rows(
        "SELECT DISTINCT graph FROM static_blocks WHERE graph NOT NULL ORDER BY len(graph), graph"
    )
    return [row.graph for row in rows]


def plan(card: Card, graph: str) -> Plan:
    """A graph that the card lacks is empty, so that it can be compared with one that has it."""
    plans = card.cached(
        "memory plans", lambda: {name: _read_plan(card, name) for name in ["", *graph_names(card)]}
    )
    return plans.get(graph, plans[""])


def _read_plan(card: Card, graph: str) -> Plan:
    rows = card.run.arrow(
        f"""SELECT device, operator AS name, coalesce(first_node, 0) AS first,
            coalesce(last_node, {_TO_THE_END}) AS last, coalesce(size_bytes, 0) AS size
        FROM static_blocks WHERE graph = $graph AND operator NOT NULL""",
        graph=graph,
    )
    columns, words = {key: rows[key].to_numpy() for key in ("first", "last", "size")}, {}
    for key in ("device", "name"):
        columns[key], words[key] = coded(rows[key])
    first, last, size = columns["first"], columns["last"], columns["size"]
    end = int(max(first.max(initial=0), last[last != _TO_THE_END].max(initial=0))) + 1
    columns["drawn_last"] = np.minimum(last, end)

    curves = []
    if (used := size != 0).any():
        moments = np.concatenate([first[used], columns["drawn_last"][used]])
        nodes, places = np.unique(moments, return_inverse=True)
        changes = np.zeros(len(nodes), np.int64)
        np.add.at(changes, places, np.concatenate([size[used], -size[used]]))
        curves.append(Curve("static", "allocated", Series(nodes, changes.cumsum())))
    total = card.run.value(
        "SELECT max(size_bytes) FROM static_blocks WHERE graph = $graph AND operator IS NULL",
        graph=graph,
    )
    if total is not None:
        curves.append(Curve("static", "reserved", Series(np.array([0, end]), np.full(2, total))))
    return Plan(Listing(columns, words, ("first", "drawn_last")), curves, end)
