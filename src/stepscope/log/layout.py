"""The bytes of a log record, as `record/native/record.h` writes them.

A process's log is a folder of `NNNNNNNN.log` segments and `notes.jsonl`, which names the stacks,
texts, places and modules that records refer to. A segment opens with a header, then repeats the
reserved totals and live blocks, so it can be read without the segments before it.
"""

from __future__ import annotations

import enum

MAGIC = 0x53504F4353505453
VERSION = 1
NOTES_FILE = "notes.jsonl"
SEGMENT_PATTERN = "*.log"

FIELDS = [
    ("kind", "u1"),
    ("flags", "u1"),
    ("place", "<u2"),
    ("thread", "<u4"),
    ("stack", "<u4"),
    ("detail", "<u4"),
    ("time", "<i8"),
    ("id", "<i8"),
    ("address", "<u8"),
    ("size", "<i8"),
    ("op", "<i8"),
    ("module", "<u4"),
    ("forward_stack", "<u4"),
]


class Kind(enum.IntEnum):
    UNFINISHED = 0
    HEADER = 1  # address: MAGIC; stack: VERSION; id: segment number; detail: errno of a failure
    ALLOC = 2  # id: block; detail: padding
    FREE = 3  # id: block
    RELEASE = 4  # id: block
    RESERVE = 5  # size: signed change; id: the device's reserved total afterwards
    OUT_OF_MEMORY = 6  # size: the request; address: what the driver had left, signed
    STEP = 7  # detail: source; address: which optimizer; id: its count of marks
    # id: operator; op: parent; place: depth; size: autograd sequence number;
    # address: the time of its end, or 0 if that has a record of its own
    OPERATOR_BEGIN = 8
    OPERATOR_END = 9  # id: operator
    ACCESS = 10  # id: block; stack: argument or result index; detail: dtype and shape
    NATIVE_STACK = 11  # id: block; detail: its C frames


class Flag(enum.IntEnum):
    CARRIED = 1
    OLDER = 2
    PENDING = 4
    BY_COLLECTOR = 8
    BACKWARD = 16
    PRIMARY = 32
    WRITE = 64
    OUTPUT = 128
    ENDED = 128  # of an ALLOC: it was freed `detail` ns later, by the stack in `forward_stack`
