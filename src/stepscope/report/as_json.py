"""The report for programs. Keys may be added; none is ever renamed."""

from __future__ import annotations

import json
from dataclasses import asdict

from stepscope.analysis.diagnosis import Diagnosis
from stepscope.analysis.findings import Finding

SCHEMA_VERSION = 1


def report_data(diagnosis: Diagnosis) -> dict[str, object]:
    return {
        "schema": SCHEMA_VERSION,
        "processes": [asdict(process) for process in diagnosis.processes],
        "findings": [_finding_data(finding) for finding in diagnosis.findings],
        "notes": diagnosis.notes,
    }


def render_json(diagnosis: Diagnosis) -> str:
    return json.dumps(report_data(diagnosis), indent=1)


def _finding_data(finding: Finding) -> dict[str, object]:
    address = None if finding.address is None else hex(finding.address)
    return asdict(finding) | {"address": address}
