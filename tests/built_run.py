"""Runs made from a few inline rows, so that answers can be worked out by hand."""

from stepscope.store.manifest import Manifest, Process, write_manifest
from stepscope.store.run import open_run
from stepscope.store.writer import TableWriter


def build_run(folder, **tables):
    with TableWriter(folder / "0") as writer:
        for table, rows in tables.items():
            writer.add_rows(table, rows)
    process = Process(folder="0", source="test", pid=1)
    write_manifest(folder, Manifest(finished=True, processes=[process]))
    return open_run(folder)
