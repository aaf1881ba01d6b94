"""Times leaks plus waste on msMemScope dumps, from a cold cache, beside a bare pass of `csv`.

    python benchmarks/dump_speed.py [--no-large]

The dumps are generated, and deleted afterwards. The exit status is 1 if a target is missed.
"""

import argparse
import csv
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SMALL, LARGE = 1_000_000, 10_000_000
MOST_RATIO, MOST_GROWTH, MOST_BYTES = 4.0, 12.5, 2_000_000_000
HEADER = (
    "ID,Event,Event Type,Name,Timestamp(ns),Process Id,Thread Id,Device Id,Ptr,Attr,"
    "Call Stack(Python),Call Stack(C)\n"
)
OPERATORS = ("addmm.default", "gelu.default", "add.Tensor", "native_layer_norm.default")
LAYERS, LEAKED_BYTES = 200, 1 << 20


class Job:
    """Steps of a forward and a backward pass that leak one block each, in the tool's row order."""

    def __init__(self) -> None:
        self.rows = self.allocations = self.used = 0
        self.held: dict[int, list[str]] = {}  # a block's rows are written when it is released
        self.blocks: dict[int, tuple[str, int]] = {}

    def row(self, event: str, name: str = "N/A", ptr: str = "N/A", attr: str = "") -> str:
        self.rows += 1
        stamp = 1_790_000_000_000_000_000 + 2_500 * self.rows
        return f"{self.rows},{event},{name},{stamp},71,71,0,{ptr},{attr},,\n"

    def change(self, event: str, block: int, sign: int) -> str:
        ptr, size = self.blocks[block]
        self.used += sign * size
        attr = f"allocation_id:{block},addr:{ptr},size:{size},total:{1 << 35},used:{self.used}"
        return self.row(f"{event},PTA", ptr=ptr, attr=f'"{{{attr}}}"')

    def allocate(self, slot: int, size: int) -> int:
        block = self.allocations = self.allocations + 1
        self.blocks[block] = (f"0x{0x12C000000000 + (slot << 22):016x}", size)
        self.held[block] = [self.change("MALLOC", block, 1)]
        return block

    def free(self, block: int) -> list[str]:
        rows = [*self.held.pop(block), self.change("FREE", block, -1)]
        del self.blocks[block]
        return rows

    def access(self, kind: str, name: str, block: int) -> None:
        ptr, size = self.blocks[block]
        tensor = f"type:PTA,dtype:torch.float32,shape:torch.Size([{size // 1024}, 256])"
        attr = f'"{{allocation_id:{block},addr:{ptr},size:{size},{tensor}}}"'
        self.held[block].append(self.row(f"ACCESS,{kind}", name, ptr, attr))

    def call(self, slot: int, inputs: list[int], out: list[str]) -> int:
        name = f"torch._ops.aten.{OPERATORS[slot % len(OPERATORS)]}"
        out.append(self.row("OP_LAUNCH,ATEN_START", name))
        for block in inputs:
            self.access("READ", name, block)
        result = self.allocate(slot, (1 + slot % 4) << 18)
        self.access("WRITE", name, result)
        out.append(self.row("OP_LAUNCH,ATEN_END", name))
        return result

    def lines(self, rows: int) -> Iterator[str]:
        yield HEADER + self.row("SYSTEM,START_TRACE")
        for step in itertools.count(1):
            out: list[str] = []
            saved: list[int] = []
            for layer in range(LAYERS):
                saved.append(self.call(layer, saved[-1:], out))
            gradient = self.call(LAYERS, saved[-1:], out)
            for layer in range(1, LAYERS + 1):
                earlier = gradient
                gradient = self.call(LAYERS + layer, [earlier, saved[-1]], out)
                out += self.free(earlier) + self.free(saved.pop())
            out += self.free(gradient)
            self.allocate(2 * LAYERS + step, LEAKED_BYTES)
            yield "".join([*out, self.row("SYSTEM,STEP", str(step))])
            if self.rows >= rows:
                break
        yield from itertools.chain(*self.held.values(), [self.row("SYSTEM,STOP_TRACE")])


class Cost(NamedTuple):
    wall: float
    cpu: float
    peak_bytes: int = 0

    def __str__(self) -> str:
        memory = f", {self.peak_bytes / 1e9:.2f} GB" if self.peak_bytes else ""
        return f"{self.wall:.1f} s wall, {self.cpu:.1f} s CPU{memory}"


def bare_pass(dump: Path) -> Cost:
    wall, cpu = time.perf_counter(), time.process_time()
    with dump.open(newline="") as file:
        for row in csv.reader(file):
            row[9].split(",")
    return Cost(time.perf_counter() - wall, time.process_time() - cpu)


def report(dump: Path) -> Cost:
    command = [sys.executable, "-m", "stepscope", "report", "--json", "--analysis", "waste"]
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile() as output:
        began = time.perf_counter()
        job = subprocess.Popen(
            [*command, str(dump)], stdout=output, env={**os.environ, "STEPSCOPE_CACHE": cache}
        )
        _, status, usage = os.wait4(job.pid, 0)
        wall = time.perf_counter() - began
        if status:
            sys.exit("stepscope report failed")
        output.seek(0)
        leaks = [f["bytes"] for f in json.load(output)["findings"] if f["kind"] == "leak"]
    if leaks != [LEAKED_BYTES]:
        sys.exit(f"the planted leak was not found: {leaks}")
    return Cost(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def measure(rows: int, rounds: int) -> tuple[Cost, Cost]:
    """Each side's quickest round."""
    with tempfile.TemporaryDirectory() as folder:
        dump = Path(folder, "memscope_dump_20260101000000.csv")
        with dump.open("w") as file:
            file.writelines(Job().lines(rows))
        bare, ours = map(
            min, zip(*((bare_pass(dump), report(dump)) for _ in range(rounds)), strict=True)
        )
        print(f"{rows:,} rows, {dump.stat().st_size / 1e6:.0f} MB")
    print(f"  csv        {bare}\n  stepscope  {ours}")
    print(
        f"  ratio      {ours.wall / bare.wall:.1f} wall, {ours.cpu / bare.cpu:.1f} CPU", flush=True
    )
    return bare, ours


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-large", action="store_true", help="skip the ten million rows")
    parser.add_argument("--rounds", type=int, default=3, help="at one million rows")
    arguments = parser.parse_args()
    bare, small = measure(SMALL, arguments.rounds)
    targets = {f"at most {MOST_RATIO:g} bare passes": small.wall <= MOST_RATIO * bare.wall}
    if not arguments.no_large:
        _, large = measure(LARGE, 1)
        print(f"  growth     {large.cpu / small.cpu:.1f} times the CPU time")
        targets["linear growth"] = large.cpu <= MOST_GROWTH * small.cpu
        targets["under 2 GB"] = large.peak_bytes < MOST_BYTES
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
