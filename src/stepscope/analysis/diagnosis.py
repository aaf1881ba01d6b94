"""Runs every analysis that has the data it needs, and gathers the result."""

from __future__ import annotations

import signal
from collections import defaultdict
from dataclasses import dataclass, replace

from stepscope.analysis.findings import Finding, Verdict
from stepscope.analysis.leaks.verdict import find_leaks
from stepscope.analysis.memory.corruption import find_corruption
from stepscope.analysis.memory.oom import find_oom
from stepscope.analysis.memory.peak import Peak, Snapshot, find_peaks, find_snapshots
from stepscope.analysis.memory.waste import find_waste
from stepscope.analysis.overflow.verdict import find_overflows
from stepscope.analysis.timing.profile import Timing, analyse_time
from stepscope.log.options import FINDING_KINDS
from stepscope.store.manifest import Manifest
from stepscope.store.run import Run
from stepscope.store.schema import FRAMEWORK_POOL


@dataclass(frozen=True)
class ProcessSummary:
    rank: int
    pid: int | None
    is_worker: bool
    steps: int
    clock: str | None
    peak_bytes: dict[str, int]
    source: str | None
    origin: str | None
    timing: Timing | None
    peaks: list[Peak]
    snapshots: list[Snapshot]


@dataclass(frozen=True)
class Diagnosis:
    processes: list[ProcessSummary]
    findings: list[Finding]  # gravest first
    notes: list[str]
    asked: frozenset[str] = frozenset()


def diagnose(run: Run, asked: frozenset[str] = frozenset()) -> Diagnosis:
    verdict = Verdict(notes=[*run.manifest.notes, *_how_it_ended(run.manifest)])
    processes = run.each_process()
    everyone: set[str] = set()
    noted_by: defaultdict[str, dict[str, None]] = defaultdict(dict)
    diagnosed = [_diagnose_process(one, asked) for one in processes]
    summaries = [summary for summary, _ in diagnosed]
    verdicts = [(one, own) for one, (_, own) in zip(processes, diagnosed, strict=True)]
    for one, own in verdicts + find_overflows(processes):
        verdict.findings += _attributed(one, own.findings)
        name = one.distinct_origin or f"rank {one.process.rank}"
        everyone.add(name)
        for note in own.notes:
            noted_by[note][name] = None
    for note, names in noted_by.items():
        some = ", ".join([*names][:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        verdict.notes.append(note if names.keys() == everyone else f"In {some}: {note}")
    verdict.findings.sort(
        key=lambda f: (FINDING_KINDS.index(f.kind), -(f.saving_bytes or 0), -(f.bytes or 0))
    )
    return Diagnosis(summaries, verdict.findings, list(dict.fromkeys(verdict.notes)), asked)


def _diagnose_process(run: Run, asked: frozenset[str]) -> tuple[ProcessSummary, Verdict]:
    process = run.process
    verdict = Verdict(notes=list(process.notes))
    leaks = find_leaks(run)
    verdict.extend(leaks)
    verdict.extend(find_oom(run, leaks.findings))
    verdict.extend(find_corruption(run))
    verdict.extend(find_waste(run, "waste" in asked))
    timing = analyse_time(run, verdict)
    return _summarise(run, timing), verdict


def _attributed(run: Run, findings: list[Finding]) -> list[Finding]:
    process = run.process
    where = f", in worker process {process.pid}" if process.is_worker else ""
    if origin := run.distinct_origin:
        where += f", in {origin}"
    return [
        replace(finding, rank=process.rank, pid=process.pid, summary=finding.summary + where)
        for finding in findings
    ]


def _summarise(run: Run, timing: Timing | None) -> ProcessSummary:
    steps = run.rows("SELECT count(*) AS total, any_value(clock) AS clock FROM steps")[0]
    peaks = run.rows(
        """SELECT device, max(allocated_bytes) FROM pool_totals
        WHERE pool = $pool AND allocated_bytes IS NOT NULL GROUP BY device ORDER BY device""",
        pool=FRAMEWORK_POOL,
    )
    process = run.process
    return ProcessSummary(
        rank=process.rank,
        pid=process.pid,
        is_worker=process.is_worker,
        steps=steps.total or len({time.step for time in timing.steps} - {None} if timing else ()),
        clock=steps.clock,
        peak_bytes=dict(peaks),
        source=process.source,
        origin=process.origin,
        timing=timing,
        peaks=find_peaks(run),
        snapshots=find_snapshots(run),
    )


def _how_it_ended(manifest: Manifest) -> list[str]:
    status = manifest.exit_status
    if status is None and not manifest.finished:
        return ["The job is still running, or was killed. This covers what it has done so far."]
    if status and status < 0:
        cause = f"signal {-status} ({signal.strsignal(-status)})"
        return [f"The job was ended by {cause}. This covers everything until then."]
    return [f"The job failed with exit status {status}."] if status else []
