"""Tells an NPU's snapshot from a CUDA one. No key says which it is."""

from __future__ import annotations

from stepscope.importers.snapshot.reading import Snapshot
from stepscope.importers.snapshot.replay import GRANULE

_NPU_PADDING = 32
_NPU_ADDRESSES = range(0x1000_0000_0000, 0x2000_0000_0000)


def device_type(snapshot: Snapshot) -> str:
    settings = " ".join(snapshot.allocator_settings)
    if "NPU" in settings or any(
        event.action == "workspace_snapshot" for trace in snapshot.device_traces for event in trace
    ):
        return "npu"
    if "CUDA" in settings:
        return "cuda"
    addresses = [segment.address for segment in snapshot.segments] or [
        event.addr for trace in snapshot.device_traces for event in trace if event.addr
    ]
    if addresses and all(address in _NPU_ADDRESSES for address in addresses):
        return "npu"
    spares = _spare_bytes(snapshot)
    return "npu" if len(spares) >= 3 and set(spares) == {GRANULE} else "cuda"


def padding(snapshot: Snapshot, kind: str) -> int:
    """What the allocator adds to a request before it rounds. A block with no room disproves it."""
    return _NPU_PADDING if kind == "npu" and 0 not in _spare_bytes(snapshot) else 0


def _spare_bytes(snapshot: Snapshot) -> list[int]:
    """In the live blocks whose requests needed no rounding, and that kept no large remainder."""
    return [
        block.size - block.requested_size
        for segment in snapshot.segments
        for block in segment.blocks
        if block.state != "inactive"
        and block.requested_size
        and block.requested_size % GRANULE == 0
        and block.size - block.requested_size <= GRANULE
    ]
