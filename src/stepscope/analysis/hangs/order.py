"""Compares the order in which ranks called their collectives."""

from __future__ import annotations

from collections.abc import Sequence

from stepscope.store.incidents import Arrival


def fallen_behind(ranks: Sequence[Sequence[Arrival]]) -> list[int]:
    """The indices of those that have made fewer calls than another member of a group."""
    counts = [{arrival.group: arrival.sequence for arrival in rank} for rank in ranks]
    most: dict[str, int] = {}
    for count in counts:
        most |= {group: max(calls, most.get(group, 0)) for group, calls in count.items()}
    return [
        index
        for index, count in enumerate(counts)
        if any(calls < most[group] for group, calls in count.items())
    ]


def parting(one: Sequence[Arrival], other: Sequence[Arrival]) -> tuple[Arrival, Arrival] | None:
    """The first calls that were paired though they differ, in kind or in step.

    A backend pairs calls by their order alone, so a job can run on for long after a skipped one.
    """
    theirs = {(arrival.group, arrival.sequence): arrival for arrival in other}
    usual_lead = None  # ranks may count their steps from different starts
    for mine in one:
        if not (paired := theirs.get((mine.group, mine.sequence))):
            continue
        lead = None if mine.step is None or paired.step is None else mine.step - paired.step
        usual_lead = lead if usual_lead is None else usual_lead
        if mine.name != paired.name or lead not in (None, usual_lead):
            return mine, paired
    return None


def words_for(arrival: Arrival) -> str:
    place = f" ({arrival.place})" if arrival.place else ""
    step = "" if arrival.step is None else f" in step {arrival.step + 1}"
    return f"{arrival.name}{place}{step}"
