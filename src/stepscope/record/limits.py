"""`--memory-limit` on accelerators: their own allocators refuse, so the error is the real one."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from stepscope.log.units import format_size
from stepscope.record.import_hook import after_import

if TYPE_CHECKING:
    from stepscope.record.session import Session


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
    # The question is whether the job fits the card, however much data the host holds.
    session.core.configure(0, session.options.c_stack)
    for index in range(backend.device_count()):
        total = backend.get_device_properties(index).total_memory
        if limit > total:
            session.gap(
                f"--memory-limit is more than the device's {format_size(total)}, so it did nothing."
            )
            continue
        backend.set_per_process_memory_fraction(limit / total, index)
        session.at_stop.append(lambda i=index: backend.set_per_process_memory_fraction(1.0, i))  # type: ignore[misc]
