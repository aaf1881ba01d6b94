"""Times, in CPU seconds, the memory comparison of two generated runs.

    python benchmarks/compare_speed.py [--operators N]

The exit status is 1 if a comparison is too slow, or matches fewer operators than were left alone.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from stepscope.analysis.memory.changes.summary import memory_changes
from stepscope.store.manifest import Manifest, Process, write_manifest
from stepscope.store.run import Run, open_run
from stepscope.store.writer import TableWriter

NAMES = pa.array([f"aten::op{number}" for number in range(120)])
STEP = 5000  # operators
SECONDS_PER_MILLION = 20


def write_run(folder: Path, codes: np.ndarray) -> Run:
    """Each operator allocates one block."""
    op, name = np.arange(len(codes)), NAMES.take(codes)
    with TableWriter(folder / "0") as writer:
        writer.add(
            "operators", op=op, name=name, is_primary=True, start_ns=op * 10, end_ns=op * 10 + 5
        )
        writer.add(
            "blocks",
            block=op,
            op=op,
            operator=name,
            device="npu:0",
            pool="framework",
            size_bytes=(codes + 1) * 512,
            alloc_ns=op * 10 + 1,
        )
    write_manifest(folder, Manifest(finished=True, processes=[Process(folder="0")]))
    return open_run(folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--operators", type=int, default=1_000_000)
    count = parser.parse_args().operators
    random = np.random.default_rng(0)
    steps = np.resize(random.integers(0, len(NAMES), STEP), count)

    def noise(length: int) -> np.ndarray:
        return random.integers(0, len(NAMES), length)

    def edited(edits: int) -> tuple[np.ndarray, int]:
        kept = np.delete(steps, random.choice(count, edits // 2, replace=False))
        places = random.integers(0, len(kept), edits // 2)
        return np.insert(kept, places, noise(len(places))), len(kept)

    cases = {
        "100 edits": edited(100),
        "2% edited": edited(count // 50),
        "nothing in common": (noise(count), 0),
    }
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        baseline = write_run(Path(scratch, "baseline"), steps)
        for name, (codes, untouched) in cases.items():
            other = write_run(Path(scratch, name), codes)
            start = time.process_time()
            matched = memory_changes(baseline, other).operators.matched
            seconds = time.process_time() - start
            print(f"{name:<18} {seconds:5.1f} s   {matched:,} matched, {untouched:,} left alone")
            missed |= matched < untouched or seconds > SECONDS_PER_MILLION * max(count / 1e6, 1)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
