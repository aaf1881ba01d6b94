"""The constants, schedule and settings of torch_npu.profiler's interface."""

from __future__ import annotations

import enum
import sys
from dataclasses import dataclass, fields
from typing import Any


def say(text: str) -> None:
    """Not a warning: filters hide those, or turn them into exceptions in the job."""
    print(f"stepscope: {text}", file=sys.stderr)


ProfilerActivity = enum.Enum("ProfilerActivity", "CPU NPU CUDA")
ProfilerAction = enum.Enum("ProfilerAction", "NONE WARMUP RECORD RECORD_AND_SAVE", start=0)
ProfilerLevel = enum.Enum("ProfilerLevel", "Level0 Level1 Level2 Level_none")
ExportType = enum.Enum("ExportType", "Text Db")
AiCMetrics = enum.Enum(
    "AiCMetrics",
    "PipeUtilization ArithmeticUtilization Memory MemoryL0 MemoryUB ResourceConflictRatio "
    "L2Cache MemoryAccess AiCoreNone",
)


def name_of(constant: object) -> str:
    """The same for our constants and for torch's or torch_npu's."""
    return str(getattr(constant, "name", constant)).rpartition(".")[2]


@dataclass
class schedule:
    """After `skip_first` steps: wait, warm up, record; `repeat` times, or for good if it is 0."""

    wait: int
    active: int
    warmup: int = 0
    repeat: int = 0
    skip_first: int = 0
    skip_first_wait: int = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            value, least = getattr(self, field.name), int(field.name == "active")
            if not isinstance(value, int) or value < least:
                say(f"schedule({field.name}={value!r}) is invalid, so {least} is used.")
                setattr(self, field.name, least)

    def __call__(self, step: int) -> ProfilerAction:
        if step < self.skip_first:
            return ProfilerAction.NONE
        step += (self.wait if self.skip_first_wait else 0) - self.skip_first
        length = self.wait + self.warmup + self.active
        cycle, place = divmod(step, length)
        if 0 < self.repeat <= cycle or place < self.wait:
            return ProfilerAction.NONE
        if place < self.wait + self.warmup:
            return ProfilerAction.WARMUP
        return ProfilerAction.RECORD if place < length - 1 else ProfilerAction.RECORD_AND_SAVE


@dataclass
class _ExperimentalConfig:
    """Handed to torch_npu's profiler on an NPU. Other devices have no use for it."""

    profiler_level: ProfilerLevel = ProfilerLevel.Level0
    aic_metrics: AiCMetrics = AiCMetrics.PipeUtilization
    l2_cache: bool = False
    msprof_tx: bool = False
    mstx: bool = False
    data_simplification: bool = True
    record_op_args: bool = False
    op_attr: bool = False
    gc_detect_threshold: float | None = None
    export_type: ExportType | list[ExportType] = ExportType.Text
    host_sys: list[Any] | None = None
    mstx_domain_include: list[str] | None = None
    mstx_domain_exclude: list[str] | None = None
    sys_io: bool = False
    sys_interconnection: bool = False

    def for_vendor(self) -> dict[str, Any]:
        """Defaults are left out, since older releases lack some of the arguments."""
        chosen = {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if getattr(self, field.name) != field.default and field.name != "export_type"
        }
        chosen["profiler_level"] = name_of(self.profiler_level)
        counted = chosen["profiler_level"] in ("Level1", "Level2")
        chosen["aic_metrics"] = name_of(self.aic_metrics) if counted else "AiCoreNone"
        return chosen
