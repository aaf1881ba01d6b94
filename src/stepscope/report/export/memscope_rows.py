"""Collects a dump's rows in the temporary table `dump_rows`."""

from __future__ import annotations

from stepscope.report.export.memscope_options import DumpOptions
from stepscope.store.run import Run

_NEVER = (1 << 63) - 2

# The order of rows that share a time.
OPENING, RESULT, RETURN, CALL, FREE, MALLOC, ARGUMENT, INSTANT, CLOSING = range(9)


class Rows:
    def __init__(self, run: Run, options: DumpOptions, as_json: bool, devices: list[str]) -> None:
        self.run, self.options, self.devices, self._as_json = run, options, devices, as_json
        self.main_device = devices[0]  # it gets the operators and marks, which name none
        run.execute(
            """CREATE OR REPLACE TEMP TABLE dump_rows (
                time_ns BIGINT, tie INTEGER, serial BIGINT, event VARCHAR, type VARCHAR,
                name VARCHAR, thread BIGINT, device VARCHAR, address UBIGINT, attr VARCHAR,
                stack BIGINT, block BIGINT)"""
        )
        self.windows = _merged(options)
        run.execute(
            """CREATE OR REPLACE TEMP TABLE dump_windows AS
            SELECT unnest($opens::BIGINT[]) AS opens, unnest($closes::BIGINT[]) AS closes""",
            opens=[opens for opens, _ in self.windows],
            closes=[closes for _, closes in self.windows],
        )

    def add(self, select: str, /, **parameters: object) -> None:
        """The query names its columns as the table does, and may leave any out."""
        self.run.execute(f"INSERT INTO dump_rows BY NAME {select}", **parameters)

    def attr(self, **values: str) -> str:
        """SQL for an Attr cell, from SQL for each value. Nulls are left out."""
        if self._as_json:  # Insight reads a JSON number as missing
            pairs = [f"""'"{k}":' || to_json(({v})::VARCHAR)::VARCHAR""" for k, v in values.items()]
        else:
            pairs = [f"'{key}:' || ({value})::VARCHAR" for key, value in values.items()]
        return f"nullif('{{' || concat_ws(',', {', '.join(pairs)}) || '}}', '{{}}')"

    def in_window(self, time: str) -> str:
        """SQL for whether a time was asked for."""
        if self.options.windows is None:
            return "true"
        return f"EXISTS (FROM dump_windows WHERE {time} >= opens AND {time} < closes)"


def pointer(address: str) -> str:
    return f"('0x' || lpad(lower(hex({address})), 16, '0'))"


def _merged(options: DumpOptions) -> list[tuple[int, int]]:
    if options.windows is None:
        return [(-_NEVER, _NEVER)]
    merged: list[tuple[int, int]] = []
    for opens, closes in sorted(options.windows):
        if merged and opens <= merged[-1][1]:
            opens, earlier = merged.pop()
            closes = max(closes, earlier)
        merged.append((opens, min(closes, _NEVER)))
    return merged
