"""The rows of the allocation table and of the component table."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stepscope.store.tables import Ints
from stepscope.viewer.opened import Card
from stepscope.viewer.tabs.memory.listing import EARLIEST, LATEST, Listing, coded, is_known
from stepscope.viewer.tabs.memory.pools import MEASURES, pools

_BEGAN = "if(older, NULL, alloc_ns)"
_NUMBERS = {
    "block": ("block", EARLIEST),
    "size": ("size_bytes", EARLIEST),
    "alloc": (f"{_BEGAN} - origin", EARLIEST),
    "free": ("free_ns - origin", LATEST),
    "duration": (f"free_ns - {_BEGAN}", LATEST),
    "release": ("release_ns - origin", LATEST),
    "active_duration": (f"release_ns - {_BEGAN}", LATEST),
    **{
        f"{measure}_at_{event}": (f"{measure}_at_{event}", EARLIEST)
        for event in ("alloc", "free")
        for measure in MEASURES
    },
}


def allocations(card: Card) -> Listing:
    return card.cached("memory allocations", lambda: _read_blocks(card))


def _read_blocks(card: Card) -> Listing:
    source = "FROM (SELECT *, $origin::BIGINT AS origin FROM blocks WHERE device = $device)"
    given = {"origin": card.origin_ns, "device": card.device}
    numbers = ", ".join(f'coalesce({sql}, {no}) AS "{key}"' for key, (sql, no) in _NUMBERS.items())
    columns = card.run.arrays(f"SELECT {numbers} {source}", **given)
    texts = card.run.arrow(f"SELECT operator, stack, stream, pool {source}", **given)
    words = {}
    columns["name"], words["name"] = coded(_names(card, texts))
    for key in ("stream", "pool"):
        columns[key], words[key] = coded(texts[key])
    if (columns["block"][1:] < columns["block"][:-1]).any():
        order = np.argsort(columns["block"], kind="stable")
        columns = {key: values[order] for key, values in columns.items()}
    _look_up_totals(card, columns, words["pool"])
    return Listing(columns, words, ("alloc", "free"))


def _names(card: Card, blocks: pa.Table) -> pa.ChunkedArray:
    """A block that no operator is known to have made goes by its source line."""
    sites = card.run.arrow(
        """SELECT stack, function || ' (' || parse_filename(file) || ':' || line || ')' AS name
        FROM sites"""
    )
    lines = sites["name"].take(pc.index_in(blocks["stack"], sites["stack"].combine_chunks()))
    return pc.coalesce(blocks["operator"], lines)


def _look_up_totals(card: Card, columns: dict[str, Ints], pool_names: list[str]) -> None:
    """Where the source gives a block no totals, they are its pool's at that time."""
    found = pools(card)
    for code, name in enumerate(pool_names):
        for event in ("alloc", "free") if name in found else ():
            happened = (columns["pool"] == code) & is_known(columns[event])
            for measure, series in found[name].series.items():
                totals = columns[f"{measure}_at_{event}"]
                wanted = happened & ~is_known(totals)
                totals[wanted] = series.at(columns[event][wanted], EARLIEST)


def components(card: Card) -> Listing:
    """The peak of each component that reserved anything, and its first time. Largest first."""

    def read() -> Listing:
        peaks = card.run.arrow(
            """SELECT DISTINCT ON (component) component, reserved_bytes AS size,
                time_ns - $origin AS time
            FROM component_totals
            WHERE device = $device AND reserved_bytes > 0 AND time_ns NOT NULL
            ORDER BY reserved_bytes DESC, time_ns, component""",
            origin=card.origin_ns,
            device=card.device,
        )
        codes, names = coded(peaks["component"])
        numbers = {key: peaks[key].to_numpy() for key in ("size", "time")}
        return Listing({"name": codes, **numbers}, {"name": names}, ("time", "time"))

    return card.cached("memory components", read)
