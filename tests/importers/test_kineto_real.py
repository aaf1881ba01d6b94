"""Queries over our tables give the figures that other tools computed from the same real traces."""

import csv
import json

import pytest
from support import SHARED, needs_shared

from stepscope.importers.opening import open_any

pytestmark = needs_shared
PROFILES = SHARED / "data" / "profiles"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPSCOPE_CACHE", str(tmp_path))


def covered_us(run, condition):
    """The length of the union of the chosen tasks."""
    return run.value(
        f"""SELECT coalesce(sum(greatest(0, end_ns - greatest(start_ns, reached))), 0) / 1000 FROM (
            SELECT start_ns, end_ns, max(end_ns) OVER (ORDER BY start_ns, task
                ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS reached
            FROM device_tasks WHERE {condition})"""
    )


@pytest.mark.parametrize("workers", [0, 4])
def test_the_tensorboard_plugins_steps(workers):
    folder = PROFILES / "cuda-kineto-resnet50"
    lines = (folder / "test" / "result_check_file.txt").read_text().splitlines()
    overviews = [json.loads(line)["steps"] for line in lines if line.startswith('{"steps"')]
    expected = [(int(r[0]), r[1], r[3], r[5]) for r in overviews[bool(workers)]["rows"]]
    run = open_any(min((folder / "samples" / f"resnet50_num_workers_{workers}").iterdir()))
    parts = ", ".join(
        f"sum(t.end_ns - t.start_ns) FILTER (kind = '{kind}') / 1000"
        for kind in ("compute", "copy", "memset")
    )
    assert expected == run.rows(
        f"""SELECT s.step, {parts} FROM device_tasks AS t
        ASOF JOIN steps AS s ON launch_ns >= s.start_ns GROUP BY 1 ORDER BY 1"""
    )


@pytest.mark.parametrize("model", ["Falconsai", "gaunernst"])
def test_tracelens_timeline_and_memory(model):
    folder = PROFILES / "cuda-tracelens-h100"
    with next(folder.glob(f"{model}*/gpu_timeline.csv")).open() as file:
        expected = {row["type"]: float(row["time ms"]) * 1000 for row in csv.DictReader(file)}
    run = open_any(next(folder.glob(f"{model}*.json.gz")))
    total = run.value("SELECT (max(end_ns) - min(start_ns)) / 1000 FROM device_tasks")
    ours = {
        "computation_time": covered_us(run, "kind IN ('compute', 'memset')"),
        "total_memcpy_time": covered_us(run, "kind = 'copy'"),
        "idle_time": total - covered_us(run, "true"),
        "total_time": total,
    }
    assert ours == pytest.approx({name: expected[name] for name in ours}, abs=0.011)
    # The blocks that we paired account for the allocator's own total at every allocation.
    assert run.rows(
        """SELECT count(DISTINCT before) FROM (
            SELECT a.allocated_at_alloc - sum(b.size_bytes) AS before
            FROM blocks AS a JOIN blocks AS b ON a.device = b.device AND b.block <= a.block
                AND (b.free_ns IS NULL OR b.free_ns > a.alloc_ns)
            WHERE NOT a.older AND a.device <> 'cpu' GROUP BY a.block, a.allocated_at_alloc)"""
    ) == [(1,)]


def test_the_events_that_hta_keeps():
    run = open_any(PROFILES / "cuda-hta-ns-nccl" / "ns_resolution_trace")
    assert run.rows(
        """SELECT count_if(launch_ns < (SELECT max(start_ns) FROM steps)), count(*)
        FROM device_tasks"""
    ) == [(4876, 6095)]


@pytest.mark.parametrize("name", ["cuda-hta-small", "cuda-hta-ns-nccl"])
def test_every_trace_opens(name):
    run = open_any(PROFILES / name)
    assert len(run.manifest.processes) == len(list((PROFILES / name).rglob("*.json.gz")))
    assert not run.manifest.notes
    assert not any(process.notes for process in run.manifest.processes)
    assert run.value("SELECT count(*) FROM device_tasks WHERE kind = 'communication'")
