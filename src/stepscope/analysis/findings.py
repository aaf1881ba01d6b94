"""What an analysis hands over."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: str
    summary: str
    rank: int | None = None
    ranks: tuple[int, ...] = ()  # all that it is about; the other fields are those of `rank`
    pid: int | None = None
    device: str | None = None
    file: str | None = None
    line: int | None = None
    bytes: int | None = None
    saving_bytes: int | None = None  # for waste, how far the peak would fall if it were mended
    holder: str | None = None
    operator: str | None = None
    steps: tuple[int, int] | None = None
    address: int | None = None
    details: dict[str, str] = field(default_factory=dict)  # the lines under the summary, by label
    data: dict[str, object] = field(default_factory=dict)  # what only programs get, by kind


@dataclass
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what could not be seen or judged

    def extend(self, other: Verdict) -> None:
        self.findings += other.findings
        self.notes += other.notes
