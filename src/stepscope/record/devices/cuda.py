"""CUDA, through torch's caching allocator."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from stepscope.log.errors import StepscopeError
from stepscope.record import build
from stepscope.record.devices.backend import SOURCES


class Cuda:
    label = "CUDA"
    module = "torch.cuda"
    uncached_variable = "PYTORCH_NO_CUDA_MEMORY_CACHING"

    def is_built(self) -> bool:
        import torch

        return bool(torch.version.cuda or torch.version.hip)

    def library(self) -> Path:
        import torch

        self._check_support()
        return build.adapter_library(
            f"cuda-{torch.version.cuda}",
            [SOURCES / "cuda.cpp"],
            [f"-isystem{path}" for path in include_folders()],
            ["-lc10_cuda"],
        )

    def describe(self) -> str:
        import torch

        count = torch.cuda.device_count()
        found = f"torch {torch.__version__}, {count} device{'s' * (count != 1)}"
        try:
            self._check_support()
            include_folders()
        except StepscopeError as error:
            return f"{found}, not recorded: {error}"
        return f"{found}, recorded through the allocator's trace tracker"

    def _check_support(self) -> None:
        import torch

        if not torch.version.cuda:
            raise StepscopeError("this is a ROCm build of torch. Use torch's own memory snapshots")
        if (backend := torch.cuda.get_allocator_backend()) != "native":
            raise StepscopeError(
                f"the job uses the {backend} allocator, and only the native caching allocator "
                "can be observed. Run it once with the native one"
            )


def include_folders() -> list[Path]:
    """Where the CUDA headers that torch's own headers need lie. No toolkit is required."""
    import torch

    major = str(torch.version.cuda).partition(".")[0]
    wheels = [
        folder
        for site in [Path(torch.__file__).parents[1], *map(Path, sys.path)]
        for folder in [
            site / f"nvidia/cu{major}/include",
            site / "nvidia/cuda_runtime/include",
            site / "nvidia/cuda_nvcc/include",
            site / "triton/backends/nvidia/include",  # has crt/, which the runtime's wheel lacks
        ]
    ]
    nvcc = shutil.which("nvcc")
    homes = [os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).parents[1], "/usr/local/cuda"]
    toolkits = [Path(home, "include") for home in homes if home]
    conda = sorted(Path(sys.prefix).glob("targets/*/include"))

    folders = []
    for header in ("cuda_runtime_api.h", "crt/host_defines.h"):
        found = [folder for folder in [*wheels, *conda, *toolkits] if (folder / header).exists()]
        if not found:
            raise StepscopeError(
                f"the CUDA header {header} was not found. Set CUDA_HOME to a CUDA {major} "
                "toolkit, or install triton, whose wheel has the headers"
            )
        folders.append(found[0])
    return list(dict.fromkeys(folders))
