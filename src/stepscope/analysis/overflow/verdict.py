"""Finds the overflows of all processes together, since one rank's NaN soon reaches the rest."""

from __future__ import annotations

from collections import Counter

from stepscope.analysis.findings import Verdict
from stepscope.analysis.overflow.calls import Overflow
from stepscope.analysis.overflow.finding import finding_of
from stepscope.analysis.overflow.followed import followed_overflows
from stepscope.analysis.overflow.inferred import inferred_overflows
from stepscope.store.run import Run

_MOST_PER_PROCESS = 3
_RECEIVED = "A NaN or an infinity arrived after another rank had it, and is not reported again."
_MORE = f"Only the first {_MOST_PER_PROCESS} origins of a NaN or an infinity are shown."


def find_overflows(processes: list[Run]) -> list[tuple[Run, Verdict]]:
    """Each finding and note with the process that it is about, the earliest origin first."""
    found: list[tuple[Run, Overflow]] = []
    verdicts: list[tuple[Run, Verdict]] = []
    for run in processes:
        if run.has("overflow_calls"):
            for overflows, notes in (followed_overflows(run), inferred_overflows(run)):
                found += [(run, overflow) for overflow in overflows]
                verdicts.append((run, Verdict(notes=notes)))
    found.sort(key=lambda pair: (_step(pair[1]), pair[1].origin.time_ns or 0))
    shown: Counter[Run] = Counter()
    for run, overflow in found:
        rivals = (other for its, other in found if its.process.rank != run.process.rank)
        if any(_explains(other, overflow) for other in rivals):
            verdict = Verdict(notes=[_RECEIVED])
        elif shown[run] == _MOST_PER_PROCESS:
            verdict = Verdict(notes=[_MORE])
        else:
            shown[run] += 1
            verdict = Verdict([finding_of(run, overflow)])
        verdicts.append((run, verdict))
    return verdicts


def _step(overflow: Overflow) -> int:
    return overflow.steps[0] if overflow.steps else 0


def _distance(overflow: Overflow) -> int:
    """From the value's making: made here, found here, or handed over by another rank."""
    if overflow.source not in ("outside", "earlier"):
        return 0
    return 2 if overflow.origin.family == "collective" and not overflow.origin.took else 1


def _explains(other: Overflow, overflow: Overflow) -> bool:
    # Steps, not times: the clocks of two hosts differ.
    return _distance(other) < _distance(overflow) and _step(other) <= _step(overflow)
