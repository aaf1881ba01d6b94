"""The analyses of dump files. Like upstream's, they print and return None."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from msmemscope.helper import call_helper
from msmemscope.settings import UsageError

WASTE_TYPES = ("early_allocation", "late_deallocation", "temporary_idleness")


def check_leaks(input_path: str | os.PathLike[str], mstx_info: str, start_index: int) -> None:
    """Print what is allocated between marks `start_index` and the next, and live at the third."""
    from msmemscope.marked_leaks import leaks_between_marks

    _check_counts(start_index=start_index)
    for line in leaks_between_marks(Path(input_path), mstx_info, start_index):
        print(line)


def check_inefficient(
    input_path: str | os.PathLike[str],
    mem_size: int = 0,
    inefficient_type: str | Sequence[str] | None = None,
    idle_threshold: int = 3000,
) -> None:
    """Label the dump's wasteful blocks of at least `mem_size` bytes, in their MALLOC rows."""
    _check_counts(mem_size=mem_size, idle_threshold=idle_threshold)
    types = [inefficient_type] if isinstance(inefficient_type, str) else inefficient_type
    if unknown := [name for name in types or () if name not in WASTE_TYPES]:
        raise UsageError(f"{unknown[0]!r} is unknown. Choose from {', '.join(WASTE_TYPES)}.")
    path = Path(input_path).absolute()
    done = call_helper("label", path, mem_size, idle_threshold, *(types or WASTE_TYPES))
    if done.returncode:
        raise UsageError(done.stderr.strip().removeprefix("msmemscope: "))
    sys.stdout.write(done.stdout)


_ANALYZERS: dict[str, tuple[str, Callable[..., None]]] = {
    "leaks": ("LeaksConfig", check_leaks),
    "inefficient": ("InefficientConfig", check_inefficient),
}


def analyze(analyzer_type: str, **options: Any) -> None:
    """Call `check_leaks` or `check_inefficient` by name."""
    _analyzer(analyzer_type)[1](**options)


def list_analyzers() -> list[str]:
    return list(_ANALYZERS)


def get_analyzer_config(analyzer_type: str) -> dict[str, Any]:
    name, function = _analyzer(analyzer_type)
    parameters = {
        key: {
            "type": parameter.annotation,
            "default": None if parameter.default is parameter.empty else parameter.default,
            "required": parameter.default is parameter.empty,
        }
        for key, parameter in inspect.signature(function).parameters.items()
    }
    return {"config_class": name, "parameters": parameters}


def _analyzer(name: str) -> tuple[str, Callable[..., None]]:
    if name not in _ANALYZERS:
        raise UsageError(f"{name!r} is not an analyzer. Choose from {', '.join(_ANALYZERS)}.")
    return _ANALYZERS[name]


def _check_counts(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, int) or value < 0:
            raise UsageError(f"{name} must be a whole number of 0 or more, not {value!r}.")
