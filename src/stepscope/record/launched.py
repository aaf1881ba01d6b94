"""Starts recording in a process of a launched job, once it has imported torch."""

from __future__ import annotations

import os
import sys

from stepscope.record.import_hook import after_import


def arm() -> None:
    after_import("torch", _start)


def _start() -> None:
    from pathlib import Path

    from stepscope.log.options import RUN_VARIABLE, Options
    from stepscope.record import session

    folder = os.environ.get(RUN_VARIABLE)
    if not folder or not os.path.isdir(folder):
        return
    try:
        session.begin(Path(folder), Options.read(os.environ))
    except Exception as error:
        session.report_failure(Path(folder), error)
        print(f"stepscope: the job goes on unrecorded: {error}", file=sys.stderr)
