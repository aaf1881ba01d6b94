"""Names the rank that never came to the collective in which another one failed."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from stepscope.analysis.hangs.order import fallen_behind, parting, words_for
from stepscope.store.incidents import MOST_ARRIVALS, Arrival
from stepscope.store.run import Run

_BACKEND_ERROR = re.compile(r"gloo|[nh]ccl|Dist\w*Error", re.IGNORECASE)


@dataclass(frozen=True)
class Attendance:
    rank: int
    arrivals: list[Arrival]
    gave_up: bool  # the backend raised an error in it


def attendance_of(run: Run) -> Attendance | None:
    """Only in a job that failed. A rank with a fault of its own needs no other explanation."""
    ending = run.process.ending
    gave_up = bool(ending and _BACKEND_ERROR.search(ending.error or ""))
    at_fault = ending and ending.how != "stopped" and not gave_up
    if at_fault or not (run.manifest.exit_status and run.has("collectives")):
        return None
    rows = run.rows(
        """WITH done AS (SELECT step, end_ns FROM steps WHERE marked)
        SELECT group_name, sequence, name, coalesce(step, (SELECT min(step) - 1 FROM done)),
            file || ':' || line
        FROM (FROM collectives WHERE sequence NOT NULL ORDER BY start_ns DESC LIMIT $most) c
        ASOF LEFT JOIN done ON c.start_ns >= done.end_ns LEFT JOIN sites USING (stack)
        ORDER BY c.start_ns""",
        most=MOST_ARRIVALS,
    )
    return Attendance(run.process.rank, [Arrival(*row) for row in rows], gave_up)


def find_absence(ranks: Sequence[Attendance]) -> list[str]:
    for failed in (rank for rank in ranks if rank.gave_up and rank.arrivals):
        last = failed.arrivals[-1]
        for other in ranks:
            theirs = [arrival for arrival in other.arrivals if arrival.group == last.group]
            if other.gave_up or 1 not in fallen_behind([[last], theirs]):
                continue
            note = (
                f"Rank {failed.rank} failed in {words_for(last)}, which rank {other.rank} never "
                f"called: it had made {theirs[-1].sequence:,} of the group's "
                f"{last.sequence:,} collectives."
            )
            if pair := parting(theirs, failed.arrivals):
                note += (
                    f" They parted where its {words_for(pair[0])} was paired with "
                    f"{words_for(pair[1])} of rank {failed.rank}."
                )
            return [note]
    return []
