"""What goes into an msMemScope dump."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from stepscope.store.tables import Window


@dataclass(frozen=True, kw_only=True)
class DumpOptions:
    events: Collection[str] = ("alloc", "free", "launch", "access")
    python_depth: int = 50  # frames of each stack; 0 leaves its column empty
    c_depth: int = 50
    devices: Collection[str] | None = None  # `npu:0`, or `npu` for each of them; None for all
    owners: bool = True
    waste: bool = True
    windows: Sequence[Window] | None = None  # the times that were asked for; None for all
    oom_top_k: int | None = 10  # None writes only the totals of a refusal
    operators: bool = True  # the two levels of `launch`
    kernels: bool = True
