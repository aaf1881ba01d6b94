"""Runs every analysis that has the data it needs, and gathers the result."""

from __future__ import annotations

import signal
from collections import defaultdict
from dataclasses import dataclass, replace

from stepscope.analysis.findings import Finding, Verdict
from stepscope.analysis.leaks.verdict import find_leaks
from stepscope.analysis.timing.profile import Timing, analyse_time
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
    source: str | None
    timing: Timing | None


@dataclass(frozen=True)
class Diagnosis:
    processes: list[ProcessSummary]
    findings: list[Finding]  # gravest first
    notes: list[str]


def diagnose(run: Run, asked: frozenset[str] = frozenset()) -> Diagnosis:
    verdict = Verdict(notes=[*run.manifest.notes, *_how_it_ended(run.manifest)])
    processes = run.each_process()
    all_ranks = {one.process.rank for one in processes}
    noted_by: defaultdict[str, set[int]] = defaultdict(set)
    summaries = []
    for one in processes:
        summary, own = _diagnose_process(one, asked)
        summaries.append(summary)
        verdict.findings += own.findings
        for note in own.notes:
            noted_by[note].add(one.process.rank)
    for note, ranks in noted_by.items():
        some = ", ".join(map(str, sorted(ranks)))
        verdict.notes.append(note if ranks == all_ranks else f"Rank {some}: {note}")
    verdict.findings.sort(key=lambda f: (FINDING_KINDS.index(f.kind), -(f.bytes or 0)))
    return Diagnosis(summaries, verdict.findings, list(dict.fromkeys(verdict.notes)))


def _diagnose_process(run: Run, asked: frozenset[str]) -> tuple[ProcessSummary, Verdict]:
    process = run.process
    verdict = Verdict(notes=list(process.notes))
    for analysis in _ANALYSES:
        verdict.extend(analysis(run))
    timing = analyse_time(run, verdict)
    worker = f", in worker process {process.pid}" if process.is_worker else ""
    verdict.findings = [
        replace(finding, rank=process.rank, pid=process.pid, summary=finding.summary + worker)
        for finding in verdict.findings
    ]
    return _summarise(run, timing), verdict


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
        timing=timing,
    )


def _how_it_ended(manifest: Manifest) -> list[str]:
    status = manifest.exit_status
    if status is None and not manifest.finished:
        return ["The job is still running, or was killed. This covers what it has done so far."]
    if status and status < 0:
        cause = f"signal {-status} ({signal.strsignal(-status)})"
        return [f"The job was ended by {cause}. This covers everything until then."]
    return [f"The job failed with exit status {status}."] if status else []
