"""Runs the vendor's profiler, which alone can time a device, into a folder of the run."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# The module, class and method through which every use of a vendor's profiler begins.
_ENTRANCES = {
    "cuda": ("torch.autograd.profiler", "profile", "_prepare_trace"),
    "npu": ("torch_npu.profiler.profiler_interface", "_ProfInterface", "init_trace"),
}
_PACKAGES = {"cuda": "torch.profiler", "npu": "torch_npu.profiler"}
_NPU_CONSTANTS = {"profiler_level": "ProfilerLevel", "aic_metrics": "AiCMetrics"}
_NPU_DEFAULTS = {"profiler_level": "Level1", "aic_metrics": "PipeUtilization"}


@dataclass(frozen=True)
class VendorSettings:
    device: str  # `cuda` or `npu`
    record_shapes: bool = False
    # Arguments of torch_npu's _ExperimentalConfig, with its constants given by name.
    experimental: Mapping[str, Any] = field(default_factory=dict)


def find_device(*, or_available: bool = False) -> str | None:
    """The kind of accelerator that the job has initialised, or else one that it could."""
    modules = {"npu": sys.modules.get("torch_npu.npu"), "cuda": sys.modules.get("torch.cuda")}
    for test in ["is_initialized", "is_available"][: 1 + or_available]:
        for kind, module in modules.items():
            if module and getattr(module, test)():
                return kind
    return None


class DeviceTrace:
    """A failure of the vendor's profiler costs the device's times, and nothing else."""

    def __init__(self, folder: Path, settings: VendorSettings, warn: Callable[[str], None]) -> None:
        self._folder, self._settings, self._warn = folder, settings, warn
        self._package = _PACKAGES[settings.device]
        self._profiler: Any = None
        self._undo = contextlib.ExitStack()

    def start(self) -> None:
        with self._harmlessly():
            package = importlib.import_module(self._package)
            if _is_running(package):
                self._warn_of_two("Device time is missing")
                return
            self._folder.mkdir(parents=True)
            make = self._for_npu if self._settings.device == "npu" else self._for_cuda
            profiler = make(package)
            profiler.start()
            self._profiler = profiler
            self._watch_entrance()

    def stop(self) -> None:
        profiler = self._profiler
        self.disown()
        if profiler is not None:
            with self._harmlessly():
                profiler.stop()

    def disown(self) -> None:
        self._profiler = None
        self._undo.close()

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _for_cuda(self, package: Any) -> Any:
        return package.profile(
            activities=package.supported_activities(),
            record_shapes=self._settings.record_shapes,
            on_trace_ready=lambda done: done.export_chrome_trace(str(self._folder / "trace.json")),
        )

    def _for_npu(self, package: Any) -> Any:
        chosen = dict(self._settings.experimental or _NPU_DEFAULTS)
        for name, constants in _NPU_CONSTANTS.items():
            if name in chosen:
                chosen[name] = getattr(getattr(package, constants), chosen[name])
        return package.profile(
            activities=[package.ProfilerActivity.CPU, package.ProfilerActivity.NPU],
            record_shapes=self._settings.record_shapes,
            on_trace_ready=package.tensorboard_trace_handler(str(self._folder)),
            experimental_config=package._ExperimentalConfig(**chosen),
        )

    def _watch_entrance(self) -> None:
        """A second profiler would fail, or lose its data. So ours gives way to the job's own."""
        module, owner_name, method = _ENTRANCES[self._settings.device]
        owner = getattr(sys.modules.get(module), owner_name, None)
        if not (original := getattr(owner, method, None)):
            return

        @functools.wraps(original)
        def give_way(*arguments: Any, **keywords: Any) -> Any:
            self._warn_of_two("Device time is missing from the moment that it started")
            self.stop()
            return original(*arguments, **keywords)

        setattr(owner, method, give_way)
        self._undo.callback(setattr, owner, method, original)

    def _warn_of_two(self, outcome: str) -> None:
        self._warn(
            f"Two profilers at once: the job runs {self._package} itself, and a device serves "
            f"only one. {outcome}. Remove one of them, or give them different steps."
        )

    @contextlib.contextmanager
    def _harmlessly(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.discard()
            self._warn(
                f"Device time is missing: {self._package} failed "
                f"({type(error).__name__}: {str(error).strip()})."
            )


def _is_running(package: Any) -> bool:
    import torch

    if torch.autograd._profiler_enabled():
        return True
    # No flag shows a profiler that is warming up, nor torch_npu's at all. Their objects do.
    for found in gc.get_referrers(package.profile):
        if type(found) is package.profile:
            action = getattr(getattr(found, "current_action", None), "name", "NONE")
            if package.__name__ == "torch.profiler":
                if action == "WARMUP" and getattr(found, "profiler", None) is not None:
                    return True
            elif action != "NONE" and _npu_has_started(found):
                return True
    return False


def _npu_has_started(profiler: Any) -> bool:
    folder = getattr(getattr(profiler, "prof_if", None), "prof_path", None)
    return bool(folder) and not getattr(profiler, "stopped", True)
