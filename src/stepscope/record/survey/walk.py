"""A breadth-first walk from roots to the tensors that they keep."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from stepscope.record.survey import edges, tensors
from stepscope.record.survey.roots import Root


class Walk:
    """A tree of entries, kept as parallel lists so that an entry is no object of its own.

    An object has one entry, under the first root to reach it. A tensor has one for each referrer,
    so that an alias cannot hide its lasting owner.
    """

    def __init__(self, user_modules: Collection[str], *, autograd: bool = True) -> None:
        self.objects: list[Any] = []
        self.parents: list[int] = []  # -1 for a root's variable
        self.names: dict[int, str] = {}
        self.roots: dict[int, Root] = {}
        self.tensors: list[int] = []
        self.complete = True
        self.autograd = autograd
        self.user_modules = user_modules
        self._seen: set[int] = set()
        self._readers: dict[int, edges.Reader | None] = {}

    def reached(self, value: object) -> bool:
        return id(value) in self._seen

    def run(self, roots: Iterable[Root], limit: int, guide: Mapping[int, object] = {}) -> None:
        """Add about `limit` entries at most. The objects in `guide` come before all others."""
        roots = list(roots)
        end = len(self.objects) + limit
        for position, root in enumerate(roots):
            queue: deque[int] = deque()
            for name, value in root.variables.items():
                entry = len(self.objects)
                self._add([value], -1, queue, guide)
                if len(self.objects) > entry:
                    self.names[entry], self.roots[entry] = name, root
            # One huge scope must leave something for the frames that follow it.
            left = max(end - len(self.objects), limit // 16)
            share = left if position == len(roots) - 1 else left * 3 // 4
            self._drain(queue, len(self.objects) + share, guide)

    def _drain(self, queue: deque[int], end: int, guide: Mapping[int, object]) -> None:
        objects, readers = self.objects, self._readers
        while queue and len(objects) < end:
            entry = queue.popleft()
            value = objects[entry]
            reader = readers[id(type(value))]
            assert reader is not None
            children = reader(value)
            if guide and id(value) in guide:
                children += [child for child in gc.get_referents(value) if id(child) in guide]
            if children:
                self._add(children, entry, queue, guide)
        self.complete &= not queue

    def _add(
        self, children: list[Any], parent: int, queue: deque[int], guide: Mapping[int, object]
    ) -> None:
        objects, seen, readers = self.objects, self._seen, self._readers
        for child in children:
            kind = type(child)
            try:
                reader = readers[id(kind)]
            except KeyError:
                reader = readers[id(kind)] = self._reader_for(kind)
            if reader is None or ((kind is dict or kind is set) and not child):
                continue
            identity = id(child)
            if reader is _of_tensor or reader is _of_tensor_alone:
                self.tensors.append(len(objects))
            elif identity in seen:
                continue
            if identity not in seen:
                seen.add(identity)
                if identity in guide:
                    queue.appendleft(len(objects))
                else:
                    queue.append(len(objects))
            objects.append(child)
            self.parents.append(parent)

    def _reader_for(self, kind: type) -> edges.Reader | None:
        if issubclass(kind, tensors.Tensor):
            return _of_tensor if self.autograd else _of_tensor_alone
        return edges.reader_for(kind, self.user_modules)


def _of_tensor(tensor: object) -> list[Any]:
    return [*tensors.python_parts(tensor), tensors.gradient(tensor)]


def _of_tensor_alone(tensor: object) -> list[Any]:
    return tensors.python_parts(tensor)
