"""Operators, their accesses, kernel launches and stacks, from one process's `events`."""

from __future__ import annotations

import re

import duckdb

from stepscope.importers.memscope.staging import write
from stepscope.store.stacks import Frame, write_stacks
from stepscope.store.writer import TableWriter

_FRAME = re.compile(r"(.*)\((\d{1,9})\): ?(.*)")
# The tool's own hooks sit on top of every stack.
_HOOKS = re.compile(r"/(msmemscope|msleaks)/\w+\.py$")

# `calls` has every operator. A primary one begins after all earlier ones of its thread have ended.
_CALLS = """CREATE OR REPLACE TABLE calls AS
SELECT *, start_ns >= coalesce(max(end_ns) OVER (PARTITION BY thread ORDER BY op
    ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), 0) AS is_primary
FROM (SELECT row_number() OVER (ORDER BY start_ns, id) AS op, * EXCLUDE (id, starts) FROM (
    SELECT id, label, thread, stack, time AS start_ns, starts,
        lead(if(starts, NULL, time)) OVER (PARTITION BY thread, label ORDER BY time, id) AS end_ns
    FROM (SELECT id, time, thread, stack, label, ends_with(type, 'START') AS starts
          FROM events JOIN names USING (name) WHERE event = 'OP_LAUNCH')) WHERE starts)"""

_NAMES = r"""CREATE OR REPLACE TABLE names AS
SELECT name, row_number() OVER () AS label,
    if(part.space = '', name, part.space || '::' || part.base) AS operator,
    if(part.overload = 'default', '', part.overload) AS overload
FROM (SELECT name, regexp_extract(name, '^torch\._ops\.(\w+)\.(\w+)\.?(\w*)$',
                                  ['space', 'base', 'overload']) AS part
      FROM (SELECT DISTINCT name FROM events WHERE event = 'OP_LAUNCH'))"""

# Autograd gives each accelerator a thread of its own.
_BACKWARD_THREADS = """SELECT DISTINCT thread FROM calls JOIN names USING (label)
    WHERE contains(operator, '_backward') AND thread != (SELECT arg_min(thread, op) FROM calls)"""


def write_operators(sql: duckdb.DuckDBPyConnection, writer: TableWriter) -> None:
    """Leaves `calls` and `names` for the tables that refer to operators."""
    sql.execute(f"{_NAMES}; {_CALLS}")
    write(
        sql,
        writer,
        "operators",
        f"""SELECT op, operator AS name, overload, 'operator' AS kind, is_primary, thread, start_ns,
            end_ns, stack, if(is_primary, 0, 1) AS depth,
            thread IN ({_BACKWARD_THREADS}) AS in_backward,
            nullif(max(if(is_primary, op, NULL)) OVER (PARTITION BY thread ORDER BY op
                                                       ROWS UNBOUNDED PRECEDING), op) AS parent
        FROM calls JOIN names USING (label) ORDER BY op""",
    )


def with_operator(rows: str, time: str) -> str:
    """SQL for `rows` with the `op` and `label` of the primary operator around `time`, if any."""
    inside = f"r.{time} <= coalesce(c.end_ns, r.{time})"
    return f"""(SELECT r.*, if({inside}, c.op, NULL) AS op, if({inside}, c.label, NULL) AS label
        FROM {rows} r ASOF LEFT JOIN (FROM calls WHERE is_primary) c
            ON r.thread = c.thread AND r.{time} >= c.start_ns)"""


def write_accesses(sql: duckdb.DuckDBPyConnection, writer: TableWriter) -> None:
    """Old dumps have no allocation ids: there it is the last block made at the address."""
    touches = """
        SELECT e.time, e.thread, e.type, e.device, e.address, e.size, e.detail, b.block, b.maker
        FROM (FROM events WHERE event = 'ACCESS' AND allocation > 0) e LEFT JOIN (
            SELECT allocation, max(block) AS block, arg_max(op, block) AS maker
            FROM blocks GROUP BY allocation) b USING (allocation)"""
    by_address = """
        SELECT e.time, e.thread, e.type, e.device, e.address, e.size, e.detail,
            if(e.time > b.free_ns, NULL, b.block), b.op
        FROM (FROM events WHERE event = 'ACCESS' AND coalesce(allocation, 0) <= 0) e
        ASOF LEFT JOIN (FROM blocks WHERE pool != 'driver') b
            ON e.device = b.device AND e.address = b.address AND e.time >= b.alloc_ns"""
    unnumbered = "FROM events WHERE event = 'ACCESS' AND coalesce(allocation, 0) <= 0 LIMIT 1"
    if sql.sql(unnumbered).fetchall():
        touches += f" UNION ALL {by_address}"
    write(
        sql,
        writer,
        "accesses",
        rf"""SELECT op, block, time AS time_ns, device, address, size AS size_bytes,
            CASE type WHEN 'WRITE' THEN true WHEN 'READ' THEN false END AS is_write,
            coalesce(type = 'WRITE' AND op = maker, false) AS is_output, dtype, shape
        FROM {with_operator(f"({touches})", "time")} LEFT JOIN (
            SELECT detail, regexp_extract(detail, '^dtype:(?:torch\.)?([^,}}]*)', 1) AS dtype,
                replace(regexp_extract(detail, 'shape:[^\[]*\[([^\]]*)', 1), ' ', '') AS shape
            FROM (SELECT DISTINCT detail FROM events WHERE event = 'ACCESS')) USING (detail)
        ORDER BY time""",
    )


def write_spans(sql: duckdb.DuckDBPyConnection, writer: TableWriter, pid: int) -> None:
    """A launch is a moment on the host, and says nothing of the device's time."""
    write(
        sql,
        writer,
        "spans",
        f"""SELECT 'kernel' AS kind, name, thread, time AS start_ns, time AS end_ns FROM events
        WHERE event = 'KERNEL_LAUNCH' AND type IN ('KERNEL_LAUNCH', 'KERNEL_START')
        UNION ALL SELECT DISTINCT 'python', name, thread, start_ns, end_ns FROM traced
        WHERE pid = {pid} ORDER BY start_ns""",
    )


def write_frames(sql: duckdb.DuckDBPyConnection, writer: TableWriter) -> None:
    texts = sql.sql("FROM texts WHERE id IN (SELECT stack FROM events) ORDER BY id").fetchall()
    write_stacks(writer, ((stack, _frames(text)) for stack, text in texts))
    write(
        sql,
        writer,
        "native_stacks",
        """SELECT block, trim(text, '"' || chr(10) || chr(13)) AS frames
        FROM blocks JOIN texts ON texts.id = native""",
    )


def _frames(text: str) -> list[Frame]:
    matches = (_FRAME.fullmatch(line.strip()) for line in text.strip('"').splitlines())
    return [Frame(m[1], int(m[2]), m[3]) for m in matches if m and not _HOOKS.search(m[1])]
