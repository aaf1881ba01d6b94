"""Takes the common keys out of Attr cells, many rows at once."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_KEYS = ("allocation_id", "addr", "size", "total", "used")


def with_attributes(batch: pa.Table) -> pa.Table:
    """Adds a column for each key, and `plain`: Attr in the CSV's form, even from JSON.

    One split serves every key, which is several times quicker than a pattern for each.
    """
    plain = pc.fill_null(batch["attr"].combine_chunks(), "")
    if b'"' in plain.buffers()[2].to_pybytes():
        plain = pc.replace_substring(plain, '"', "")
    cells = pc.split_pattern(plain, ",")
    items = pc.ascii_trim(pc.list_flatten(cells), "{} ")
    rows = pc.list_parent_indices(cells).to_numpy()
    for key in _KEYS:
        chosen = pc.indices_nonzero(pc.starts_with(items, key + ":")).to_numpy()
        values = pc.binary_slice(items.take(chosen).view(pa.binary()), len(key) + 1, 1 << 30)
        values = values.view(pa.string())
        if key != "addr":
            values = _as_numbers(values)
        places = np.full(len(plain), -1)
        places[rows[chosen][::-1]] = np.arange(len(chosen))[::-1]  # a row's first one wins
        batch = batch.append_column(f"attr_{key}", values.take(pa.array(places, mask=places < 0)))
    for name in ("id", "time", "pid", "thread"):
        batch = batch.set_column(batch.column_names.index(name), name, _as_numbers(batch[name]))
    return batch.append_column("plain", plain)


def _as_numbers(cells: pa.Array) -> pa.Array:
    """Plain digits convert quickly here. Anything else stays text, for SQL's lenient cast."""
    try:
        return cells.cast(pa.int64())
    except pa.ArrowInvalid:
        return cells
