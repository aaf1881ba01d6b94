"""Compiles the C++ sources against the job's own Python and torch, once, under a lock."""

from __future__ import annotations

import fcntl
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stepscope.log.errors import StepscopeError
from stepscope.log.folders import cache_folder

NATIVE = Path(__file__).parent / "native"
OLDEST_TORCH = (2, 7)


class BuildError(StepscopeError):
    pass


def compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    if chosen and not shutil.which(chosen[0]):
        raise BuildError(
            f"CXX names {chosen[0]}, which is not installed. Unset CXX, or install a C++ "
            "compiler (apt install g++, or dnf install gcc-c++) and name that."
        )
    found = chosen or [name for name in ("g++", "clang++", "c++") if shutil.which(name)][:1]
    if not found:
        raise BuildError(
            "recording needs a C++ compiler, and none is on PATH. Install one "
            "(apt install g++, or dnf install gcc-c++), or name it in CXX."
        )
    return found


@functools.cache  # an adapter must link to the core that is loaded, even after an upgrade
def core_library() -> Path:
    return _library("core", sorted(NATIVE.glob("*.c*")), [], [])


def adapter_library(
    name: str,
    sources: Sequence[Path],
    compile_flags: Sequence[str] = (),
    link_flags: Sequence[str] = (),
) -> Path:
    """A device adapter, linked to the core. `name` should hold its backend's version."""
    core = core_library().resolve()  # a link to the cache must not make another build
    return _library(name, sources, compile_flags, [str(core), *link_flags])


def _library(
    name: str, sources: Sequence[Path], compile_flags: Sequence[str], link_flags: Sequence[str]
) -> Path:
    import torch

    _check_support(torch.__version__)
    root = Path(torch.__file__).parent
    if not (root / "include/c10").exists():  # conda puts headers and libraries under its prefix
        root = next((up for up in root.parents if (up / "include/c10").exists()), root)
    compile_flags = [*_common_flags(root), *compile_flags]
    lib = root / "lib"
    link_flags = [f"-L{lib}", f"-Wl,-rpath,{lib}", *link_flags, "-lc10", "-ltorch_cpu", "-ldl"]

    # Two builds of one torch version can differ in ABI, so the key covers the build itself.
    key = hashlib.sha256(
        repr((sys.version, torch.version.git_version, compile_flags, link_flags)).encode()
    )
    for source in [*sources, *sorted({h for s in sources for h in s.parent.glob("*.h")})]:
        key.update(source.read_bytes())
    folder = cache_folder("native") / (
        f"{sys.implementation.cache_tag}-{platform.machine()}-torch{torch.__version__}"
    )
    target = folder / f"{name}-{key.hexdigest()[:16]}.so"
    if not target.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not target.exists():
                _build(name, sources, compile_flags, link_flags, target)
    return target


def _check_support(torch_version: str) -> None:
    if sys.platform != "linux":
        raise BuildError("recording works on Linux only. Reading files works everywhere.")
    if tuple(map(int, re.findall(r"\d+", torch_version)[:2])) < OLDEST_TORCH:
        raise BuildError(
            f"recording needs torch 2.7 or newer, and the job has {torch_version}. Upgrade it, "
            "or profile with torch's own profiler and give its files to `stepscope report`."
        )


def _common_flags(torch_root: Path) -> list[str]:
    import torch

    includes = [torch_root / "include", torch_root / "include/torch/csrc/api/include"]
    # conda links torch's own headers in from its prefix, and leaves pybind11's there.
    prefix = [] if (includes[0] / "pybind11").exists() else [(includes[0] / "c10").resolve().parent]
    return [
        "-O2",
        "-DNDEBUG",  # as in torch's wheels: RecordFunction's layout depends on it
        "-fPIC",
        "-fvisibility=hidden",
        "-fno-semantic-interposition",
        "-fno-plt",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-I{NATIVE}",
        *(f"-isystem{path}" for path in [*includes, sysconfig.get_path("include")]),
        *(f"-idirafter{path}" for path in prefix),
        *shlex.split(os.environ.get("STEPSCOPE_CXXFLAGS", "")),
    ]


def _language(source: Path) -> list[str]:
    import torch

    if source.suffix == ".c":
        return ["-xc", "-std=gnu11"]
    return ["-std=c++20" if torch.__version__ >= "2.10" else "-std=c++17"]


def _tuning_flags(cxx: Sequence[str], scratch: str) -> list[str]:
    """Inlining across files shortens the path of every event, where the toolchain can do it."""
    trial = [*cxx, "-shared", "-fPIC", "-xc++", os.devnull, "-o", f"{scratch}/trial.so"]
    return [] if subprocess.run([*trial, "-flto"], capture_output=True).returncode else ["-flto"]


def _build(
    name: str,
    sources: Sequence[Path],
    compile_flags: Sequence[str],
    link_flags: Sequence[str],
    target: Path,
) -> None:
    cxx = compiler()
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise BuildError(
            "recording needs Python's headers. Install them "
            "(apt install python3-dev, or dnf install python3-devel)."
        )
    print(f"stepscope: building the recorder ({name}), once for this torch", file=sys.stderr)
    log = target.with_suffix(".log")

    def run(arguments: Sequence[str]) -> None:
        done = subprocess.run(
            [*cxx, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        if done.returncode:
            log.write_text(f"{shlex.join(done.args)}\n{done.stderr}")
            first = next((line for line in done.stderr.splitlines() if "error" in line), "")
            raise BuildError(
                f"the recorder did not compile: {first or 'no message'}. The full output is in "
                f"{log}. Name another compiler in CXX if this one is older than GCC 10."
            )

    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        tuning = _tuning_flags(cxx, scratch)
        objects = [f"{scratch}/{source.stem}.o" for source in sources]
        jobs = [
            [*_language(source), *tuning, *compile_flags, "-c", str(source), "-o", output]
            for source, output in zip(sources, objects, strict=True)
        ]
        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
            list(pool.map(run, jobs))
        run(["-shared", *tuning, *objects, *link_flags, "-o", f"{scratch}/library.so"])
        os.replace(f"{scratch}/library.so", target)
