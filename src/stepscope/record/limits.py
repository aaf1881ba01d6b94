"""`--memory-limit` on accelerators: their own allocators refuse, so the error is the real one."""

from __future__ import annotations

import os
import sys
import weakref
from typing import TYPE_CHECKING, Any

from stepscope.log.units import format_size
from stepscope.record.import_hook import after_import

if TYPE_CHECKING:
    from stepscope.record.session import Session

_on_devices: weakref.WeakSet[Session] = weakref.WeakSet()


def host_limit(session: Session) -> int:
    """0 for none. An accelerator's job has to fit the card, however much the host holds."""
    return 0 if session in _on_devices else session.options.memory_limit or 0


def apply_to_devices(session: Session) -> None:
    import torch

    def when_initialised(name: str) -> None:
        backend = sys.modules[name]

        def apply() -> None:
            with session.guarded("Limiting device memory"):
                _limit(session, backend)

        backend._lazy_call(apply)

    if torch.version.cuda:
        when_initialised("torch.cuda")
    after_import("torch_npu", lambda: when_initialised("torch_npu.npu"))


def _limit(session: Session, backend: Any) -> None:
    limit = session.options.memory_limit
    if not limit or not session.core.recording():
        return
    _on_devices.add(session)
    session.core.configure(host_limit(session), session.options.c_stack)
    current, count = backend.current_device(), backend.device_count()
    # Limiting a device makes a context on it, so a rank keeps off the other ranks' cards.
    rank = os.environ.get("LOCAL_RANK", "")
    indices = sorted({current, int(rank) % count}) if rank.isdecimal() else range(count)
    fractions = {}
    try:
        for index in indices:
            total = backend.get_device_properties(index).total_memory
            if limit <= total:
                fractions[index] = limit / total
            else:
                session.gap(
                    f"--memory-limit is above the device's {format_size(total)}, so it did nothing."
                )
    finally:
        backend.set_device(current)
    _set_fractions(backend, fractions)
    session.at_stop.append(lambda: _set_fractions(backend, dict.fromkeys(fractions, 1.0)))


def _set_fractions(backend: Any, fractions: dict[int, float]) -> None:
    current = backend.current_device()
    try:
        for index, fraction in fractions.items():
            backend.set_per_process_memory_fraction(fraction, index)
    finally:
        backend.set_device(current)  # torch_npu switches to the device, and stays there
