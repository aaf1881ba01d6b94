"""Python stacks, from operators' `Call stack` text or from the Python calls around a moment."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

import numpy as np

from stepscope.importers.kineto.events import Columns, Gatherer
from stepscope.store.nesting import innermost, nest
from stepscope.store.stacks import Frame, write_stacks
from stepscope.store.tables import Ints
from stepscope.store.writer import TableWriter

_FRAME = re.compile(r"(.+?)\((\d+)\)(?:: (.*))?")


class Stacks:
    """Hands out stack ids, and writes only the stacks that were asked for."""

    def __init__(self, gathered: Gatherer, python: Columns) -> None:
        self._python = python
        self._texts = list(gathered.stacks)
        self._names = list(gathered.names["python"])
        self._used: list[Ints] = [np.empty(0, np.int64)]
        # A path is a chain of calls, however often it was taken: its outer path and a name.
        self._paths: list[tuple[int, int]] = []
        self._path_of = self._find_paths()
        self._parse = functools.cache(_parse)

    @property
    def lines_are_rough(self) -> bool:
        """Where torch traces Python calls, it names each by the line of its `def`."""
        return bool(self._paths) and any((used > 0).any() for used in self._used)

    def at(self, threads: Ints, times: Ints, otherwise: Ints | None = None) -> Ints:
        """The stack of the Python calls around each moment; else `otherwise`, or -1."""
        stacks = np.full(len(times), -1) if otherwise is None else otherwise
        if self._paths and len(times):
            python = self._python
            calls = innermost(python["thread"], python["start"], python["end"], threads, times)
            stacks = np.where(calls >= 0, self._path_of[calls] + len(self._texts), stacks)
        self._used.append(np.unique(stacks))
        return stacks

    def of_operators(self, operators: Columns) -> Ints:
        stacks = np.where(operators["stack"] > 0, operators["stack"], -1)
        lacking = stacks < 0
        stacks[lacking] = self.at(operators["thread"][lacking], operators["start"][lacking])
        self._used.append(np.unique(stacks))
        return stacks

    def write(self, writer: TableWriter) -> None:
        used = np.unique(np.concatenate(self._used))
        write_stacks(writer, ((one, list(self._frames(one))) for one in used[used > 0].tolist()))

    def _find_paths(self) -> Ints:
        python = self._python
        parents, depths = nest(python["thread"], python["start"], python["end"])
        paths = np.full(len(parents) + 1, -1)  # the extra one is the parent of the outermost
        order = np.argsort(depths, kind="stable")
        for level in np.split(order, np.flatnonzero(np.diff(depths[order])) + 1):
            keys = paths[parents[level]] * len(self._names) + python["name"][level]
            _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
            paths[level] = len(self._paths) + inverse
            samples = level[first]
            fields = paths[parents[samples]], python["name"][samples]
            self._paths += zip(*(field.tolist() for field in fields), strict=True)
        return paths[:-1]

    def _frames(self, stack: int) -> Iterator[Frame]:
        if stack < len(self._texts):
            yield from filter(None, map(self._parse, self._texts[stack].split(";")))
            return
        path = stack - len(self._texts)
        while path >= 0:
            path, name = self._paths[path]
            if frame := self._parse(self._names[name]):
                yield frame


def _parse(text: str) -> Frame | None:
    """None for built-in functions and modules, which have no source line."""
    found = _FRAME.fullmatch(text.strip())
    return Frame(found[1], int(found[2]), found[3]) if found else None
