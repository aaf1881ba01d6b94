"""The page's tables: one sorted page as JSON, or all filtered rows as CSV."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from stepscope.store.tables import Tables
from stepscope.viewer.query import Query

_LONGEST_PAGE = 1000
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "\uff1d", "\uff0b", "\uff0d", "\uff20")


@dataclass(frozen=True)
class Download:
    name: str
    header: Sequence[str]
    batches: Iterable[Iterable[Sequence[object]]]

    def chunks(self) -> Iterator[str]:
        yield "\ufeff" + _csv([self.header])  # without the mark, Excel misreads UTF-8
        yield from map(_csv, self.batches)


def _csv(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_as_text(cell) for cell in row] for row in rows)
    return text.getvalue()


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name such as `=cmd()`."""
    if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS):
        return f"'{cell}"
    return cell


@dataclass(frozen=True)
class Paging:
    sort: str | None
    descending: bool
    page: int  # counted from 1
    length: int

    @classmethod
    def of(cls, query: Query, columns: Iterable[str]) -> Paging:
        """`sort=-size` sorts by that column, largest first."""
        wanted = query.text("sort")
        sort = wanted.removeprefix("-")
        return cls(
            sort if sort in set(columns) else None,
            wanted.startswith("-"),
            query.integer("page", 1, 1),
            query.integer("length", 20, 1, _LONGEST_PAGE),
        )

    def offset(self, total: int) -> int:
        """A page beyond the last is the last."""
        return min(self.page - 1, max(total - 1, 0) // self.length) * self.length

    def reply(self, rows: Sequence[Mapping[str, object]], total: int) -> dict[str, object]:
        return {"rows": rows, "total": total, "page": self.offset(total) // self.length + 1}


def table_reply(
    query: Query,
    tables: Tables,
    sql: str,
    /,
    *,
    name: str,
    columns: Mapping[str, str],
    order: str,
    parameters: Mapping[str, object] | None = None,
) -> dict[str, object] | Download:
    """`columns` gives the CSV's title of each sortable column; `order` must leave no ties."""
    paging, given = Paging.of(query, columns), parameters or {}
    if paging.sort:
        order = f'"{paging.sort}" {"DESC" if paging.descending else "ASC"} NULLS LAST, {order}'
    if query.flag("csv"):
        keys = ", ".join(f'"{key}"' for key in columns)
        batches = tables.batches(f"SELECT {keys} FROM ({sql}) ORDER BY {order}", **given)
        return Download(f"{name}.csv", list(columns.values()), batches)
    total = tables.value(f"SELECT count(*) FROM ({sql})", **given)
    limit = f"LIMIT {paging.length} OFFSET {paging.offset(total)}"
    rows = tables.rows(f"FROM ({sql}) ORDER BY {order} {limit}", **given)
    return paging.reply([row._asdict() for row in rows], total)
