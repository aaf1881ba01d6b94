"""How the time and memory of a cold `stepscope report` grow with the number of ranks. Linux only.

python benchmarks/rank_scaling.py [--ranks 8,16,64,256] [--cores N]
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from many_ranks import write_trace

MiB = 1 << 20


def family(pid):
    """The process and its descendants, each with its proportional set size in bytes."""
    sizes = []
    with contextlib.suppress(OSError, IndexError):  # it has just ended
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
        sizes.append(int(rollup.split("\nPss:")[1].split()[0]) * 1024)
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            sizes += family(child)
    return sizes


def measure(folder, ranks):
    for rank in range(ranks):
        write_trace(folder / "traces", rank, 8 * MiB if rank == 0 else MiB)
    began, peak, processes = time.monotonic(), 0, 0
    with (folder / "report.json").open("w") as output, (folder / "errors").open("w") as errors:
        report = subprocess.Popen(
            [sys.executable, "-m", "stepscope", "report", folder / "traces", "--json"],
            env=os.environ | {"STEPSCOPE_CACHE": str(folder / "cache")},
            stdout=output,
            stderr=errors,
        )
        while not (ended := os.wait4(report.pid, os.WNOHANG))[0]:
            sizes = family(report.pid)
            peak, processes = max(peak, sum(sizes)), max(processes, len(sizes))
            time.sleep(0.1)
    wall, usage = time.monotonic() - began, ended[2]
    assert ended[1] == 0, (folder / "errors").read_text()
    findings = json.loads((folder / "report.json").read_text())["findings"]
    assert [f["ranks"] for f in findings if f["kind"] == "leak"] == [[0], [*range(1, ranks)]]
    return wall, usage.ru_utime + usage.ru_stime, peak, processes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", default="8,16,64,256")
    parser.add_argument("--cores", type=int, help="with 1, no worker is started")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    print("ranks  wall s   CPU s  CPU s/rank  peak MiB  processes")
    for ranks in map(int, options.ranks.split(",")):
        with tempfile.TemporaryDirectory() as folder:
            wall, cpu, peak, processes = measure(Path(folder), ranks)
        print(
            f"{ranks:5} {wall:7.1f} {cpu:7.1f} {cpu / ranks:11.3f} {peak / MiB:9.0f}",
            f"{processes:10}",
            flush=True,
        )


if __name__ == "__main__":
    main()
