"""Streams Chrome trace events into a JSON array. DuckDB makes the text of each."""

from __future__ import annotations

import json
from typing import TextIO

from stepscope.store.run import Run


class TraceWriter:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._separator = ""

    def add(self, **event: object) -> None:
        self._write([json.dumps(event)])

    def name_process(self, pid: int, name: str, label: str | None = None) -> None:
        self.add(ph="M", name="process_name", pid=pid, tid=0, args={"name": name})
        if label:
            self.add(ph="M", name="process_labels", pid=pid, tid=0, args={"labels": label})

    def name_thread(self, pid: int, tid: int, name: str) -> None:
        self.add(ph="M", name="thread_name", pid=pid, tid=tid, args={"name": name})

    def select(self, run: Run, source: str, /, **fields: object) -> None:
        """An event for each row of `source`. Fields are SQL; a dictionary of them is nested."""
        for batch in run.batches(f"SELECT {_json_object(fields)} FROM {source}"):
            self._write([text for (text,) in batch])

    def _write(self, events: list[str]) -> None:
        self._file.write(self._separator + ",\n".join(events))
        self._separator = ",\n"


def _json_object(fields: dict[str, object]) -> str:
    pairs = [
        f"'{key}', {_json_object(value) if isinstance(value, dict) else value}"
        for key, value in fields.items()
    ]
    # Merging into nothing drops the keys that are null.
    return f"json_merge_patch('{{}}', json_object({', '.join(pairs)}))"
