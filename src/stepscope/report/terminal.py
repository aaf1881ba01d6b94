"""The report for people."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stepscope.analysis.diagnosis import Diagnosis, ProcessSummary
from stepscope.analysis.findings import Finding
from stepscope.log.units import count_of, format_size

_MOST_FINDINGS = 10
_MOST_NOTES = 12
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def make_console(*, stderr: bool = False) -> Console:
    """Lines are never wrapped, so that paths can be copied and logs searched."""
    console = Console(stderr=stderr, soft_wrap=True, highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 400
    return console


def plain(text: object, style: str = "") -> Text:
    """Names come from recordings, and must not be able to steer the terminal."""
    return Text(_CONTROL.sub(" ", str(text)), style)


def print_report(console: Console, diagnosis: Diagnosis, path: str) -> None:
    several_ranks = len({process.rank for process in diagnosis.processes}) > 1
    for finding in diagnosis.findings[:_MOST_FINDINGS]:
        _print_finding(console, finding, several_ranks)
    if (more := len(diagnosis.findings) - _MOST_FINDINGS) > 0:
        print_line(console, "more", f"{count_of(more, 'smaller finding')}; --json lists them all")
    if not diagnosis.findings and diagnosis.processes:
        print_line(console, "OK", "no findings", "bold green")
    for note in diagnosis.notes[:_MOST_NOTES]:
        print_line(console, "note", note, "yellow")
    if (more := len(diagnosis.notes) - _MOST_NOTES) > 0:
        print_line(console, "note", f"and {more} more; --json lists them all", "yellow")
    print_line(console, "seen", f"{_overview(diagnosis.processes)}.  Stored in {path}")


def print_line(
    console: Console, label: str, text: str, style: str = "dim", indent: int = 0
) -> None:
    head = " " * indent + f"{label:<4}  "
    console.print(plain(head, style), plain(text.replace("\n", "\n" + " " * len(head))), sep="")


def print_table(
    console: Console, columns: Sequence[str], rows: Iterable[Sequence[object]], title: str = ""
) -> None:
    """Columns whose cells all start like numbers are set flush right."""
    cells = [["" if value is None else str(value) for value in row] for row in rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="bold")
    for index, column in enumerate(columns):
        numeric = all(re.match(r"[-+]?\d|$", row[index]) for row in cells)
        table.add_column(plain(column), justify="right" if numeric else "left", overflow="fold")
    for row in cells:
        table.add_row(*map(plain, row))
    if title:
        console.print(plain(title, "bold"))
    console.print(table)


def _print_finding(console: Console, finding: Finding, with_rank: bool) -> None:
    rank = f"rank {finding.rank}: " if with_rank and finding.rank is not None else ""
    print_line(console, finding.kind.upper(), rank + finding.summary, "bold red")
    for label, text in finding.details.items():
        print_line(console, label, text, "green" if label == "fix" else "dim", indent=2)


def _overview(processes: list[ProcessSummary]) -> str:
    if not processes:
        return "no process"
    main = max(processes, key=lambda process: (not process.is_worker, process.steps))
    workers = sum(process.is_worker for process in processes)
    parts = [
        count_of(main.steps, "step") + (f" (from {main.clock})" if main.clock else ""),
        count_of(len(processes) - workers, "process"),
    ]
    if workers:
        parts[-1] += f" and {count_of(workers, 'worker')}"
    peaks = [
        (d != "cpu", size, d) for process in processes for d, size in process.peak_bytes.items()
    ]
    if peaks:
        _, size, device = max(peaks)
        parts.append(f"peak {format_size(size)} on {device}")
    return ", ".join(parts)
