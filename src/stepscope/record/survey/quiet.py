"""Keeps a survey from changing the job, above all the moment at which its collector next runs."""

from __future__ import annotations

import contextlib
import gc
import sys
import types
from collections.abc import Iterator

import torch

_BALLAST = 4096
_LONG_TURN_SECONDS = 1.0


class Quiet:
    def __init__(self) -> None:
        # The collector runs when containers made outnumber containers freed. Ours end up on the
        # interpreter's free lists, where they still count; freeing cells, which have no free
        # list, takes the count back down.
        self._ballast = [types.CellType() for _ in range(_BALLAST)]

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        collecting = gc.isenabled()
        gc.disable()
        count = gc.get_count()[0]
        # Other threads wait, so that what they drop is not kept alive by the walk.
        turn = sys.getswitchinterval()
        sys.setswitchinterval(_LONG_TURN_SECONDS)
        try:
            with torch._C.DisableTorchFunction():
                yield
        finally:
            sys.setswitchinterval(turn + 1e-7)  # the setter truncates to microseconds
            excess = gc.get_count()[0] - count
            if excess > 0:
                del self._ballast[-excess:]
            else:
                self._ballast.extend(types.CellType() for _ in range(min(-excess, _BALLAST)))
            if collecting:
                gc.enable()
