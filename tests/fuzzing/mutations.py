"""Damages one file of a seed: mostly in a way that keeps its syntax, so that it gets in deep."""

import contextlib
import copy
import csv
import gzip
import io
import json
import math
import pickle
import re
import sqlite3

import numpy as np

from stepscope.store.log_reader import RECORD

NUMBERS = [0, 1, -1, 7, 2**16, 2**31, 2**40, 2**53, 2**62, 2**63 - 1, -(2**63), 2**64, 10**30]
NUMBERS += [0.5, -0.001, 1e300, math.inf, math.nan]
TEXTS = [
    "",
    " ",
    "N/A",
    "x",
    "'",
    '"',
    "\0",
    "²",
    "٣",
    "名",
    "\ud800",
    "a\nb",
    "[b]",
    "%s{0}",
    "../x",
]
TEXTS += ["9" * 5000, "0x" + "f" * 20, "1e999", "(" * 3000, "1,2", ":"]
VALUES = [*NUMBERS, *TEXTS, None, True, [], {}, [None], [[1]], {"a": 1}, ["x", 1]]
_TOKEN = re.compile(r"0x[0-9a-f]+|\d+|[A-Za-z_]+|\W")


def mutate(random, name, data):
    with contextlib.suppress(Exception):  # an earlier mutation may have spoilt the syntax
        if random.random() < 0.85:
            return _BY_SUFFIX[name.rpartition(".")[2]](random, data)
    return _bytes(random, data)


def _bytes(random, data):
    at, other = (random.randrange(len(data) + 1) for _ in range(2))
    changed = data[:at] + bytes([random.randrange(256)]) + data[at + 1 :]
    spliced, zipped = data[:at] + data[other:], gzip.compress(data, mtime=0)
    nested = data[:at] + b"[" * 100_000 + data[at:]
    return random.choice([data[:at], changed, changed, spliced, zipped, zipped[:at], nested])


def _text(random, text):
    tokens = list(_TOKEN.finditer(text))
    numbers = [token for token in tokens if token[0][0].isdigit()]
    if not tokens or random.random() < 0.3:
        return str(random.choice(NUMBERS + TEXTS))
    token = random.choice(numbers if numbers and random.random() < 0.7 else tokens)
    return text[: token.start()] + str(random.choice(NUMBERS + TEXTS)) + text[token.end() :]


def _value(random, old):
    if random.random() < 0.7:
        if isinstance(old, str):
            return _text(random, old)
        if isinstance(old, int | float):
            return random.choice([*NUMBERS, old + 1, -old])
    return copy.deepcopy(random.choice(VALUES))


def _places(node, path=""):
    if isinstance(node, dict | list):
        kind = node.get("note", "") if isinstance(node, dict) else None
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            where = path if kind is None else f"{path}/{kind}{key}"
            yield where, node, key
            yield from _places(node[key], where + ".")


def _tree(random, tree):
    """Picks the kind of place first, so that rare keys get as many tries as common ones."""
    places = list(_places(tree))
    chosen = random.choice(sorted({place[0] for place in places}))
    places = [place[1:] for place in places if place[0] == chosen]
    (parent, key), action = random.choice(places), random.random()
    if action < 0.12:
        del parent[key]
    elif action < 0.2 and isinstance(parent, list):
        parent.insert(random.randrange(len(parent)), copy.deepcopy(parent[key]))
    elif action < 0.2:
        parent[_text(random, key)] = parent.pop(key)
    else:
        value = _value(random, parent[key])
        for one, at in places if action < 0.4 else [(parent, key)]:
            one[at] = value
    return tree


def _json(random, data):
    return json.dumps(_tree(random, json.loads(data))).encode()


def _json_lines(random, data):
    notes = _tree(random, [json.loads(line) for line in data.splitlines()])
    return "".join(json.dumps(note) + "\n" for note in notes).encode()


def _pickle(random, data):
    class DataOnly(pickle.Unpickler):
        find_class = None

    return pickle.dumps(_tree(random, DataOnly(io.BytesIO(data)).load()))


def _csv(random, data):
    rows = list(csv.reader(io.StringIO(data.decode())))
    row, action = random.choice(rows[1:]), random.random()
    column = random.randrange(len(row))
    value = _text(random, row[column])
    if action < 0.1:
        rows = [one[:column] + one[column + 1 :] for one in rows]
    elif action < 0.2:
        rows = _tree(random, rows)
    else:
        for one in rows[1:] if action < 0.4 else [row]:
            one[column] = value
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode(errors="surrogatepass")


def _database(random, data):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.deserialize(data)
        (table,) = random.choice(database.execute("SELECT name FROM sqlite_master").fetchall())
        column = random.choice(database.execute(f"PRAGMA table_info({table})").fetchall())[1]
        row, old = random.choice(
            database.execute(f'SELECT rowid, "{column}" FROM {table}').fetchall()
        )
        value, action = _value(random, old), random.random()
        if action < 0.1:
            database.execute(f'ALTER TABLE {table} DROP COLUMN "{column}"')
        elif action < 0.15:
            database.execute(random.choice(["DROP TABLE ", "DELETE FROM "]) + table)
        elif action < 0.2:
            database.execute(f"INSERT INTO {table} SELECT * FROM {table}")
        else:
            update = f'UPDATE {table} SET "{column}" = ? WHERE rowid = ? OR ?'
            try:
                database.execute(update, (value, row, action < 0.4))
            except (sqlite3.Error, OverflowError, UnicodeError):
                database.execute(update, (random.choice([None, b"\xff"]), row, action < 0.4))
        database.commit()
        return database.serialize()


def _records(random, data):
    records = np.frombuffer(data, RECORD).copy()
    rows = np.flatnonzero(records["kind"] == random.choice(np.unique(records["kind"])))
    field = random.choice(RECORD.names)
    value = random.choice([*NUMBERS[:11], random.randrange(36), random.randrange(256)])
    rows = rows if random.random() < 0.3 else random.choice(rows)
    records[field][rows] = np.int64(value).astype(RECORD[field])
    return records.tobytes()


def _lines(random, data):
    return _text(random, data.decode("latin-1")).encode("latin-1", errors="replace")


_BY_SUFFIX = {
    "json": _json, "jsonl": _json_lines, "pickle": _pickle, "csv": _csv, "db": _database,
    "log": _records, "txt": _lines, "ir": _lines, "npy": _lines,
}  # fmt: skip
