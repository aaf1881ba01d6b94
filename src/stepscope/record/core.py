"""The C++ core as Python sees it. `native/module.cpp` implements this interface."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, cast

from stepscope.record import build


class Core(Protocol):
    def start(self, folder: str, header: str, segment_bytes: int, max_bytes: int) -> None:
        """Record into a new subfolder of `folder`; `header` is the JSON of its first note."""

    def stop(self) -> None: ...

    def recording(self) -> bool: ...

    def has_log(self) -> bool:
        """Whether this process has written anything. The log opens at the first event."""

    def note(self, line: str) -> None:
        """Append one line of JSON to the notes."""

    def now(self) -> int:
        """The log's clock, in nanoseconds since the epoch; 0 unless recording."""

    def mark_step(self, source: str, identity: int, step: int = 0) -> None: ...

    def record_operators(self, event_limit: int) -> None:
        """Record operators for that many more events; 0 turns it off, -1 has no limit."""

    def install(self, module_call_code: object, set_eval_frame: object) -> bool:
        """Hook the CPU allocator, once. False if only part of the hook could be set."""

    def on_collection(self, phase: str, info: dict[str, int]) -> None:
        """For `gc.callbacks`: flags the blocks that the collector frees."""

    def set_survey(self, survey: Callable[[int, int], None]) -> None:
        """Have `survey(stack, count)` called at a safe point as loops go on.

        The core follows one site of the outermost running loop, and calls soon after its count
        of allocations reaches 3, 4, 6, 8, 12, 16, ...
        """

    def sites(self) -> list[tuple[str, int, int, int, int, int]]:
        """(device, stack, live blocks, live bytes, allocations, new highs) of each site.

        Sites with no live block are listed once they have repeated.
        """

    def live_blocks(self, device: str, stack: int, limit: int) -> list[tuple[int, int, int]]:
        """(address, size, allocation time) of a site's live blocks, oldest first.

        More than `limit` are thinned evenly.
        """

    def heap_bytes(self) -> int:
        """Bytes in use on the C heap, less recorded CPU tensors; -1 where libc cannot tell."""

    def stack_of_node(self, sequence_number: int) -> int:
        """The stack that made a recent autograd node, or 0."""

    def configure(self, host_limit: int, native_depth: int) -> None:
        """Limit CPU tensors to that many bytes, and record that many C frames; 0 turns each off."""

    def current_stack(self) -> int:
        """The caller's stack, or 0. In a recorded backward pass, that of the forward operator."""

    def block_at(self, device_type: str, index: int, address: int) -> int:
        """The id of the live block that starts at `address`, or 0. The CPU's index is 0."""

    def adopt(self, address: int, size: int) -> None:
        """Count a CPU storage that the recording has not seen as an older block.

        Its free is seen only if it was allocated after `install`.
        """

    def host_tensor_bytes(self) -> int: ...

    def fail_at_exit(self, status: int) -> None:
        """Exit with `status` if the process would otherwise exit with 0."""


@functools.cache
def load() -> Core:
    return cast(Core, load_extension("stepscope_core", build.core_library()))


def load_extension(name: str, library: Path) -> object:
    loader = importlib.machinery.ExtensionFileLoader(name, str(library))
    spec = importlib.machinery.ModuleSpec(name, loader, origin=str(library))
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
