"""Lines up long sequences with many differences, in linear time: exactly, a window at a time."""

from __future__ import annotations

import numpy as np

from stepscope.store.tables import Ints

_WINDOW = 2048
_KEPT = _WINDOW * 3 // 4  # the rest of a window's path is bent towards its corner
_ANCHOR = 32  # so many equal items in a row are no accident; a power of two


def common_prefix(a: Ints, b: Ints) -> int:
    length, done, stride = min(len(a), len(b)), 0, 256
    while done < length:
        end = min(done + stride, length)
        differs = a[done:end] != b[done:end]
        first = int(differs.argmax())
        if differs[first]:
            return done + first
        done, stride = end, stride * 4
    return length


def align_by_windows(a: Ints, b: Ints, use_anchors: bool = True) -> tuple[Ints, Ints]:
    tail = common_prefix(a[::-1], b[::-1])
    ends = np.arange(len(a) - tail, len(a)), np.arange(len(b) - tail, len(b))
    a, b = a[: len(a) - tail], b[: len(b) - tail]
    parts = []
    x = y = 0
    while x < len(a) and y < len(b):
        if same := common_prefix(a[x:], b[y:]):
            parts.append((np.arange(x, x + same), np.arange(y, y + same)))
            x, y = x + same, y + same
            continue
        is_last = max(len(a) - x, len(b) - y) <= _WINDOW
        i, j, step = _window(a[x : x + _WINDOW], b[y : y + _WINDOW], _WINDOW if is_last else _KEPT)
        if use_anchors and not is_last and not _has_run(i, j):
            # One side may have a stretch that is longer than a window.
            anchor = _next_anchor(a[x:], b[y:])
            use_anchors = anchor is not None
            if anchor and max(anchor) > _KEPT:
                step = anchor
                i, j = align_by_windows(a[x : x + step[0]], b[y : y + step[1]], False)
        parts.append((i + x, j + y))
        x, y = x + step[0], y + step[1]
    parts.append(ends)
    return np.concatenate([i for i, _ in parts]), np.concatenate([j for _, j in parts])


def _window(a: Ints, b: Ints, kept: int) -> tuple[Ints, Ints, tuple[int, int]]:
    """The start of a longest common subsequence, and how far it got on each side.

    A row of the usual table is one integer, with a zero bit wherever the length rises. The table
    is filled from the back, so that the path is read from the front and puts off its gaps.
    """
    left, right = a.tolist(), b.tolist()
    places: dict[int, int] = {}
    for bit, item in enumerate(reversed(right)):
        places[item] = places.get(item, 0) | 1 << bit
    row = ones = (1 << len(right)) - 1
    rows = []
    for item in reversed(left):
        matches = row & places.get(item, 0)
        row = ((row + matches) | (row - matches)) & ones
        rows.append(row)
    i, j = [], []
    x = y = 0
    end_x, end_y, top = min(len(left), kept), min(len(right), kept), len(right) - 1
    while x < end_x and y < end_y:
        if left[x] == right[y]:
            i.append(x)
            j.append(y)
            x, y = x + 1, y + 1
        elif rows[-1 - x] >> (top - y) & 1:
            y += 1
        else:
            x += 1
    return np.array(i, np.int64), np.array(j, np.int64), (x, y)


def _has_run(i: Ints, j: Ints) -> bool:
    span = _ANCHOR - 1
    return bool(np.any((i[span:] - i[:-span] == span) & (j[span:] - j[:-span] == span)))


def _next_anchor(a: Ints, b: Ints) -> tuple[int, int] | None:
    """The nearest place from which both sides agree for a while."""
    horizon = _WINDOW
    while True:
        _, i, j = np.intersect1d(_hashes(a[:horizon]), _hashes(b[:horizon]), return_indices=True)
        if len(i):
            nearest = np.argmin(i + j)
            return int(i[nearest]), int(j[nearest])
        if horizon >= max(len(a), len(b)):
            return None
        horizon *= 8


def _hashes(items: Ints) -> Ints:
    """One for each stretch of an anchor's length. A collision only makes for a poor anchor."""
    width = 1
    while width < _ANCHOR:
        mixed = items[:-width] * 0x5851F42D4C957F2D
        items = (mixed ^ (mixed >> 29)) + items[width:]
        width *= 2
    return items
