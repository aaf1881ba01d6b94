"""What an operator says that it writes, and which changed bytes that leaves unexplained."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stepscope.record.regions import Extent, Region, extent_of


@dataclass(frozen=True)
class Operand:
    name: str
    extent: Extent
    is_written: bool


@dataclass(frozen=True)
class Change:
    changed_bytes: int
    first_offset: int
    last_offset: int


def tensors_in(value: object) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def is_collective(name: str) -> bool:
    return name.startswith(("c10d::", "_c10d_functional::"))


def operands(schema: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Operand]:
    found = []
    for index, argument in enumerate(schema.arguments):
        value = args[index] if index < len(args) else kwargs.get(argument.name)
        # torch's own schemas omit two kinds of write: running statistics, and collectives' results.
        is_written = (
            bool(argument.alias_info and argument.alias_info.is_write)
            or argument.name in ("running_mean", "running_var")
            or is_collective(schema.name)
        )
        extents = filter(None, map(extent_of, tensors_in(value)))
        found += [Operand(f"argument `{argument.name}`", extent, is_written) for extent in extents]
    return found


def unexplained(
    region: Region, before: bytes, after: bytes, written: Sequence[Extent]
) -> Change | None:
    """Declaring one part of a storage does not excuse a write to the next."""
    own = region.extent
    written = [extent for extent in written if extent.overlaps(own)]
    if before == after or any(extent.covers(own) or not region.is_dense for extent in written):
        return None
    old, new = (torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in (before, after))
    differs = old != new
    for extent in written:
        differs[max(0, extent.start - own.start) : extent.end - own.start] = False
    offsets = differs.nonzero()
    return Change(len(offsets), int(offsets[0]), int(offsets[-1])) if len(offsets) else None


def nearest(candidates: Sequence[Operand], device: str, address: int) -> str | None:
    """The operand that the write most likely ran out of, in words."""

    def distance(operand: Operand) -> int:
        return max(0, address - operand.extent.end, operand.extent.start - address)

    here = [operand for operand in candidates if operand.extent.device == device]
    operand = min(here, key=lambda o: (distance(o), not o.is_written), default=None)
    if operand is None or distance(operand) > max(4096, operand.extent.end - operand.extent.start):
        return None
    if address >= operand.extent.end:
        return f"{address - operand.extent.end:,} bytes past the end of its {operand.name}"
    if address < operand.extent.start:
        return f"{operand.extent.start - address:,} bytes before its {operand.name}"
    return f"inside its {operand.name}, which it declares as read-only"
