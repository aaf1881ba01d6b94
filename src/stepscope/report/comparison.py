"""Prints a comparison."""

from __future__ import annotations

import json
from dataclasses import asdict

from rich.console import Console

from stepscope.analysis.comparison import Comparison
from stepscope.log.units import format_time
from stepscope.report.as_json import SCHEMA_VERSION
from stepscope.report.console import print_line, print_table

_TITLES = {
    "kernels": "Kernels, per step",
    "device": "Operators' own time on the device, per step",
    "host": "Operators' own time on the host, per step",
}
_SLOWER, _FASTER = 8, 3


def comparison_json(comparison: Comparison) -> str:
    return json.dumps({"schema": SCHEMA_VERSION, **asdict(comparison)}, indent=1)


def print_comparison(console: Console, comparison: Comparison) -> None:
    print_line(console, "A", comparison.baseline)
    print_line(console, "B", comparison.other)
    for subject, title in _TITLES.items():
        changes = comparison.time[subject]
        if not changes:
            continue
        before, after = sum(c.baseline_ns for c in changes), sum(c.ns for c in changes)
        slower = [change for change in changes if change.change_ns > 0][:_SLOWER]
        faster = [change for change in changes if change.change_ns < 0][-_FASTER:]
        print_table(
            console,
            ["name", "change", "A", "B", "calls in A", "calls in B"],
            [
                [
                    c.name[:70],
                    ("+" if c.change_ns > 0 else "") + format_time(c.change_ns),
                    format_time(c.baseline_ns),
                    format_time(c.ns),
                    f"{c.baseline_calls:g}",
                    f"{c.calls:g}",
                ]
                for c in slower + faster
            ],
            f"{title}: {format_time(before)} in A, {format_time(after)} in B",
        )
    for note in comparison.notes:
        print_line(console, "note", note, "yellow")
