"""Numbers a snapshot's stacks."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from stepscope.store.stacks import Frame

_NATIVE = re.compile(r"^(\?\?)?$|\.(c|cc|cpp|cu|cuh|cxx|h|hpp|S|so[.\d]*)$")


class _Frame(msgspec.Struct):
    filename: str = ""
    line: int | None = None
    name: str | None = None


class Stacks:
    """Each device has ids of its own, so that a line run on two is not taken to repeat twice."""

    def __init__(self) -> None:
        self._ids: dict[tuple[int, tuple[Frame, ...]], int] = {}
        self._seen: dict[tuple[int, ...], int | None] = {}
        self._frames: dict[int, Frame | None] = {}

    def __iter__(self) -> Iterator[tuple[int, tuple[Frame, ...]]]:
        return ((stack, frames) for (_, frames), stack in self._ids.items())

    def id_of(self, device: int, frames: Any) -> int | None:
        """Of the Python frames, or None. Frames are known by identity, so keep them alive."""
        key = (device, *map(id, frames or ()))
        if key not in self._seen:
            python = tuple(filter(None, map(self._frame, frames or ())))
            known = self._ids
            self._seen[key] = known.setdefault((device, python), len(known)) if python else None
        return self._seen[key]

    def _frame(self, raw: object) -> Frame | None:
        if id(raw) not in self._frames:
            one = msgspec.convert(raw, _Frame)
            native = _NATIVE.search(one.filename)
            self._frames[id(raw)] = None if native else Frame(one.filename, one.line, one.name)
        return self._frames[id(raw)]
