"""Picks the two sides of a comparison, and gathers what changed."""

from __future__ import annotations

from dataclasses import dataclass

from stepscope.analysis.timing.changes import TimeChange, time_changes
from stepscope.log.errors import StepscopeError
from stepscope.store.run import Run


@dataclass(frozen=True)
class Side:
    label: str
    run: Run  # of one process


@dataclass(frozen=True)
class Comparison:
    baseline: str
    other: str
    time: dict[str, list[TimeChange]]
    notes: list[str]


def pick_side(run: Run, path: str, rank: int | None = None, step: int | None = None) -> Side:
    processes = [one for one in run.each_process() if not one.process.is_worker]
    ranks = sorted({one.process.rank for one in processes})
    if not ranks:
        raise StepscopeError(f"{path} holds no process, so there is nothing to compare.")
    if rank is not None and rank not in ranks:
        raise StepscopeError(f"{path} has no rank {rank}. Pick from {_listing(ranks)}.")
    chosen = ranks[0] if rank is None else rank
    processes = [one for one in processes if one.process.rank == chosen]
    label = f"{path}, rank {chosen}" if len(ranks) > 1 else path
    if step is None:
        return Side(label, max(processes, key=lambda one: len(one.process.tables)))

    known: list[int] = []
    for one in processes:
        steps = {row.step: row for row in one.rows("FROM steps WHERE start_ns IS NOT NULL")}
        if step in steps:
            return Side(
                f"{label}, step {step}", one.during((steps[step].start_ns, steps[step].end_ns))
            )
        known += steps
    has = f"holds steps {_listing(sorted(known))} only. Pick two of those" if known else "has none"
    raise StepscopeError(f"cannot compare step {step}: {label} {has}.")


def _listing(numbers: list[int]) -> str:
    if len(numbers) > 2 and numbers == list(range(numbers[0], numbers[-1] + 1)):
        return f"{numbers[0]}-{numbers[-1]}"
    return ", ".join(map(str, numbers[:20]))


def compare(baseline: Side, other: Side) -> Comparison:
    time = time_changes(baseline.run, other.run)
    notes = []
    if not any(time.values()):
        notes.append(
            "Times cannot be compared: a side has no operators or kernels. "
            "Record both with --profile or --ops all."
        )
    return Comparison(baseline.label, other.label, time, notes)
