"""Lines up two sequences of integers."""

from __future__ import annotations

import numpy as np

from stepscope.analysis.memory.alignment_windows import align_by_windows, common_prefix
from stepscope.store.tables import Ints

_MOST_EDITS = 600
# Repetitive sequences have long snakes on many diagonals, so their total length is bounded too.
_MOST_PASSES = 100
_SHORT_SNAKE = 4


def align(a: Ints, b: Ints) -> tuple[Ints, Ints]:
    """Rising indices `i` and `j` with `a[i] == b[j]`.

    They are those of Myers' shortest edit script while that is short, and close to it beyond.
    """
    a, b = np.asarray(a, np.int64), np.asarray(b, np.int64)
    if not len(a) or not len(b):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    if exact := _myers(a, b):
        return exact
    # What only one side has can never match, and is often the whole difference.
    in_a, in_b = np.flatnonzero(np.isin(a, b)), np.flatnonzero(np.isin(b, a))
    i, j = align_by_windows(a[in_a], b[in_b])
    return in_a[i], in_b[j]


def _myers(a: Ints, b: Ints) -> tuple[Ints, Ints] | None:
    """Round `d` holds how far into `a` each diagonal gets with `d` edits. None if too costly."""
    rounds: list[tuple[Ints, Ints]] = []
    budget = _MOST_PASSES * (len(a) + len(b))
    reach = np.zeros(0, np.int64)
    for edits in range(_MOST_EDITS + 1):
        diagonals = np.arange(-edits, edits + 1, 2)
        start = np.maximum(np.append(-1, reach + 1), np.append(reach, 0))
        reach = _follow_snakes(a, b, start, diagonals)
        rounds.append((start, reach))
        done = np.flatnonzero((reach >= len(a)) & (reach - diagonals >= len(b)))
        if len(done):
            return _trace_back(rounds, int(done[0]))
        budget -= int((reach - start).sum())
        if budget < 0:
            break
    return None


def _follow_snakes(a: Ints, b: Ints, start: Ints, diagonals: Ints) -> Ints:
    reach = start.copy()
    going = np.arange(len(reach))
    for _ in range(_SHORT_SNAKE):
        x, y = reach[going], reach[going] - diagonals[going]
        inside = (x < len(a)) & (y < len(b))
        going = going[inside][a[x[inside]] == b[y[inside]]]
        reach[going] += 1
    for at in going.tolist():
        reach[at] += common_prefix(a[reach[at] :], b[reach[at] - diagonals[at] :])
    return reach


def _trace_back(rounds: list[tuple[Ints, Ints]], at: int) -> tuple[Ints, Ints]:
    i, j = [], []
    for edits in reversed(range(len(rounds))):
        start, reach = rounds[edits]
        snake = np.arange(start[at], reach[at])
        i.append(snake)
        j.append(snake - (2 * at - edits))
        if edits and (at == edits or rounds[edits - 1][1][at] != start[at]):
            at -= 1
    return np.concatenate(i[::-1]), np.concatenate(j[::-1])
