"""Finds a process's errors in CANN's logs.

They lie in `debug/plog/plog-PID_TIME.log` (older releases have no `debug`), and what the device
sent back in `debug/device-N/device-PID_TIME.log`. A line reads
`[ERROR] MODULE(PID,NAME):2021-10-17-05:54:07.599.074 [file:line]text`.
"""

from __future__ import annotations

import contextlib
import re
from collections import deque
from pathlib import Path

_MOST_LINES = 10
_CODE = re.compile(
    r"(?:error code(?: is)?|runtime result|ErrCode|retCode)\s*[:=]?\s*\[?(\d{6})\b", re.IGNORECASE
)
_FROM_ACL = re.compile(r"\bACL\b|\b[aA]cl[a-z]+[A-Z]|NPU (function )?error|\bERR\d{5}\b")


def is_acl_error(message: str) -> bool:
    return bool(_FROM_ACL.search(message)) and "out of memory" not in message


def error_code(text: str) -> int | None:
    match = _CODE.search(text)
    return int(match[1]) if match else None


def last_errors(folder: Path, pid: int, since_ns: int) -> list[str]:
    """Older files are those of an earlier process with the same pid."""
    errors: list[str] = []
    for name in (f"device-*/device-{pid}_*.log", f"plog/plog-{pid}_*.log"):
        for file in sorted([*folder.glob(name), *folder.glob(f"*/{name}")]):
            with contextlib.suppress(OSError):
                if file.is_file() and file.stat().st_mtime_ns >= since_ns - 2 * 10**9:
                    with file.open(encoding="utf-8", errors="replace") as lines:
                        found = deque((x for x in lines if x.startswith("[ERROR]")), _MOST_LINES)
                    errors += [line.strip()[:1000] for line in found]
    errors.sort(key=lambda line: line.partition("):")[2][:27])
    return list(dict.fromkeys(errors))[-_MOST_LINES:]
