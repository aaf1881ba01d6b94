"""Loads a snapshot without running any of it, and checks its shape."""

from __future__ import annotations

import gzip
import pickle
from pathlib import Path
from typing import Annotated, Any, NoReturn

import msgspec

from stepscope.log.errors import StepscopeError

Size = Annotated[int, msgspec.Meta(ge=0, lt=1 << 50)]
Address = Annotated[int, msgspec.Meta(ge=0)]
Index = Annotated[int, msgspec.Meta(ge=0, lt=1 << 16)]
Microseconds = Annotated[int, msgspec.Meta(lt=1 << 53)]


class Block(msgspec.Struct, gc=False):
    size: Size
    state: str
    address: Address | None = None  # older files leave it to be added up
    requested_size: Size | None = None
    frames: Any = ()  # not copied: the pickle shares each frame among all its stacks


class Segment(msgspec.Struct):
    address: Address
    total_size: Size
    blocks: list[Block]
    device: Index = 0
    stream: int = 0


class Event(msgspec.Struct, gc=False):
    action: str
    addr: Address = 0
    size: Size = 0
    stream: int = 0
    frames: Any = ()
    time_us: Microseconds = 0
    device_free: int | None = None


class Annotation(msgspec.Struct):
    name: str = ""
    stage: str = ""
    time_us: Microseconds = 0


class Snapshot(msgspec.Struct):
    segments: list[Segment]
    device_traces: list[list[Event]] = []
    allocator_settings: dict[str, Any] = {}
    external_annotations: list[Annotation] = []


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise _GlobalRefusedError(f"{module}.{name}")


class _GlobalRefusedError(Exception):
    pass


def read_snapshot(path: Path) -> Snapshot:
    try:
        with path.open("rb") as file:
            zipped = file.peek(2).startswith(b"\x1f\x8b")
            data = _DataOnly(gzip.GzipFile(fileobj=file) if zipped else file).load()
    except _GlobalRefusedError as error:
        raise StepscopeError(
            f"{path} refers to the Python object {str(error)[:80]!r}, and loading that could run "
            "code. A memory snapshot holds only plain data: save it with `_dump_snapshot`."
        ) from None
    except EOFError:
        raise damaged(path, "it is cut off") from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise damaged(path, str(error) or type(error).__name__) from None
    try:
        # `memory_snapshot()` gives the segments alone.
        return msgspec.convert({"segments": data} if isinstance(data, list) else data, Snapshot)
    except msgspec.ValidationError as error:
        raise damaged(path, error) from None


def damaged(path: Path, cause: object) -> StepscopeError:
    return StepscopeError(f"{path} is a damaged memory snapshot ({cause}). Copy or dump it again.")
