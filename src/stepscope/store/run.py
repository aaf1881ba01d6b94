"""Opens a run. It is never written to."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from pathlib import Path

import duckdb

from stepscope.log.errors import StepscopeError
from stepscope.log.folders import cache_folder
from stepscope.store.manifest import Manifest, Process, is_run, read_manifest
from stepscope.store.tables import Tables, Window


class Run(Tables):
    """The tables of a run's processes, or of one of them."""

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        numbers: list[int] | None = None,
        database: duckdb.DuckDBPyConnection | None = None,
    ) -> None:
        self.folder = folder
        self.manifest = manifest
        self.numbers = list(range(len(manifest.processes))) if numbers is None else numbers
        super().__init__({n: folder / manifest.processes[n].folder for n in self.numbers}, database)

    def only(self, number: int) -> Run:
        """A view of one process, with a cursor of its own."""
        view = Run(self.folder, self.manifest, [number], self._database)
        view._windows = self._windows
        return view

    def during(self, *windows: Window) -> Run:
        """A view of what began in these windows; for a device task, what was launched in them."""
        view = Run(self.folder, self.manifest, self.numbers, self._database)
        view._windows = [*self._windows, list(windows)]
        return view

    def each_process(self) -> list[Run]:
        return [self.only(number) for number in self.numbers]

    @property
    def process(self) -> Process:
        (number,) = self.numbers
        return self.manifest.processes[number]

    @property
    def distinct_origin(self) -> str | None:
        """The process's file or folder, where its rank alone would not tell it from another."""
        process = self.process
        others = (p for p in self.manifest.processes if p.rank == process.rank)
        return process.origin if any(p.origin != process.origin for p in others) else None


def open_run(path: str | os.PathLike[str]) -> Run:
    folder = Path(path)
    if not folder.exists():
        raise StepscopeError(f"there is no {folder}. Check the path.")
    if not is_run(folder):
        raise StepscopeError(
            f"{folder} is not a stepscope run. Give the folder that `stepscope run` printed."
        )
    manifest = read_manifest(folder)
    if manifest.finished:
        _check_whole(folder, manifest)
        return Run(folder, manifest)

    # The job is still running, or was killed together with its launcher.
    from stepscope.store.fold import fold_logs

    scratch = Path(tempfile.mkdtemp(dir=cache_folder("unfinished")))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    try:
        return Run(scratch, fold_logs(folder, scratch, manifest))
    except OSError as error:
        raise StepscopeError(
            f"cannot turn the logs of {folder} into tables: {error}. "
            "Free some disk space, or set STEPSCOPE_CACHE to a folder that has some."
        ) from None


def _check_whole(folder: Path, manifest: Manifest) -> None:
    for process in manifest.processes:
        for table in process.tables:
            if not (file := folder / process.folder / f"{table}.parquet").exists():
                raise StepscopeError(f"{file} is missing. Copy the whole run again.")
