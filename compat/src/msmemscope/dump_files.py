"""A dump's own rows, CSV or db. Tables lose the rows' ids and text, which some results quote."""

from __future__ import annotations

import contextlib
import csv
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msmemscope.settings import UsageError

ATTR_COLUMN = 9
_SQLITE = b"SQLite format 3"


class Row(NamedTuple):
    place: int  # a CSV's record number, with the header as 0, or a db's rowid
    id: int
    event: str
    type: str
    name: str
    time: int
    pid: str
    device: str
    pointer: str
    attr: str

    @property
    def size(self) -> int:
        found = re.search(r'[{,]\s*"?size"?:\s*"?(-?\d+)', self.attr)
        return int(found[1]) if found else 0

    @property
    def is_shadow(self) -> bool:
        return bool(re.search(r'shadow"?:\s*"?true', self.attr))


def is_database(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_SQLITE)) == _SQLITE
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Give a dump file.") from None


def read_rows(path: Path) -> Iterator[Row]:
    """In the file's order, which is not that of time."""
    try:
        for place, cells in _db_records(path) if is_database(path) else _csv_records(path):
            serial, event, kind, name, time, pid, _, device, pointer, attr, *_ = cells
            name = name.strip('"')
            yield Row(place, int(serial), event, kind, name, int(time), pid, device, pointer, attr)
    except UsageError:
        raise
    except (ValueError, csv.Error, sqlite3.Error) as error:
        raise UsageError(f"{path} is damaged ({error}). Use the file as it was written.") from None


def csv_records(path: Path) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))  # a stack may be 1000 frames deep
    with path.open(newline="", encoding="utf-8-sig", errors="surrogateescape") as file:
        yield from csv.reader(file)


def _csv_records(path: Path) -> Iterator[tuple[int, list[str]]]:
    records = enumerate(csv_records(path))
    _, header = next(records, (0, [""]))
    if len(header) <= ATTR_COLUMN or header[ATTR_COLUMN].lower() != "attr":
        raise UsageError(f"{path} is not a dump. Give a memscope_dump_*.csv or .db file.")
    return ((place, cells) for place, cells in records if cells)


def dump_table(database: sqlite3.Connection, path: Path) -> str:
    tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
    if not (found := tables & {"memscope_dump", "leaks_dump"}):
        raise UsageError(f"{path} is not a dump: it has no table memscope_dump.")
    return str(max(found))


def _db_records(path: Path) -> Iterator[tuple[int, list[str]]]:
    uri = f"{path.absolute().as_uri()}?mode=ro"
    if not Path(f"{path}-wal").exists():  # else reading leaves SQLite's side files behind
        uri += "&immutable=1"
    with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
        for place, *cells in database.execute(f"SELECT rowid, * FROM {dump_table(database, path)}"):
            yield place, ["" if cell is None else str(cell) for cell in cells]
