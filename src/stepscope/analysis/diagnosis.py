"""Runs every analysis that has the data it needs, and gathers the result."""

from __future__ import annotations

import signal
from dataclasses import dataclass, replace

from stepscope.analysis.findings import Finding, Verdict
from stepscope.analysis.leaks.verdict import find_leaks
from stepscope.log.options import FINDING_KINDS
from stepscope.store.manifest import Manifest
from stepscope.store.run import Run
from stepscope.store.schema import FRAMEWORK_POOL

_ANALYSES = (find_leaks,)


@dataclass(frozen=True)
class ProcessSummary:
    rank: int
    pid: int | None
    is_worker: bool
    steps: int
    clock: str | None
    peak_bytes: dict[str, int]


@dataclass(frozen=True)
class Diagnosis:
    processes: list[ProcessSummary]
    findings: list[Finding]  # gravest first
    notes: list[str]


def diagnose(run: Run) -> Diagnosis:
    verdict = Verdict(notes=[*run.manifest.notes, *_how_it_ended(run.manifest)])
    processes = run.each_process()
    several_ranks = len({one.process.rank for one in processes}) > 1
    for one in processes:
        own = _diagnose_process(one)
        if several_ranks:
            own.notes = [f"Rank {one.process.rank}: {note}" for note in own.notes]
        verdict.extend(own)
    verdict.findings.sort(key=lambda f: (FINDING_KINDS.index(f.kind), -(f.bytes or 0)))
    summaries = [_summarise(one) for one in processes]
    return Diagnosis(summaries, verdict.findings, list(dict.fromkeys(verdict.notes)))


def _diagnose_process(run: Run) -> Verdict:
    process = run.process
    verdict = Verdict(notes=list(process.notes))
    for analysis in _ANALYSES:
        verdict.extend(analysis(run))
    worker = f", in worker process {process.pid}" if process.is_worker else ""
    verdict.findings = [
        replace(finding, rank=process.rank, pid=process.pid, summary=finding.summary + worker)
        for finding in verdict.findings
    ]
    return verdict


def _summarise(run: Run) -> ProcessSummary:
    steps = run.rows("SELECT count(*) AS total, any_value(clock) AS clock FROM steps")[0]
    peaks = run.rows(
        """SELECT device, max(allocated_bytes) FROM pool_totals
        WHERE pool = $pool AND allocated_bytes IS NOT NULL GROUP BY device ORDER BY device""",
        pool=FRAMEWORK_POOL,
    )
    process = run.process
    return ProcessSummary(
        process.rank, process.pid, process.is_worker, steps.total, steps.clock, dict(peaks)
    )


def _how_it_ended(manifest: Manifest) -> list[str]:
    status = manifest.exit_status
    if status is None and not manifest.finished:
        return ["The job is still running, or was killed. This covers what it has done so far."]
    if status and status < 0:
        cause = f"signal {-status} ({signal.strsignal(-status)})"
        return [f"The job was ended by {cause}. This covers everything until then."]
    return [f"The job failed with exit status {status}."] if status else []
