"""The environment that makes every Python process of a job record itself."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from stepscope.log.options import RUN_VARIABLE

# Holds nothing but a sitecustomize module, so it shadows none of the job's packages.
BOOT_FOLDER = str(Path(__file__).parent.parent / "record" / "boot")


def injection_variables(run: Path, environment: Mapping[str, str]) -> dict[str, str]:
    others = environment.get("PYTHONPATH")
    return {
        RUN_VARIABLE: str(run.absolute()),
        "PYTHONPATH": os.pathsep.join([BOOT_FOLDER, others]) if others else BOOT_FOLDER,
    }
