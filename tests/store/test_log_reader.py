"""A log may be cut at any byte, as when its machine loses power."""

import random
import shutil

import pytest
from support import python, report_of, write_script

from stepscope.store.run import open_run

pytestmark = pytest.mark.job


@pytest.fixture(scope="module")
def unfinished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    source = """
        import os, torch, stepscope
        stepscope.start("run")
        kept = []
        for _ in range(10):
            kept.append(torch.ones(4096).sin())
            stepscope.step()
        os._exit(0)
    """
    python(write_script(folder, source), cwd=folder)
    return folder / "run"


@pytest.mark.parametrize("pattern", ["*.log", "notes.jsonl"])
def test_cut_log_gives_a_prefix_of_the_whole(unfinished, tmp_path, pattern):
    sql = "SELECT block, address, size_bytes, alloc_ns FROM blocks ORDER BY block"
    whole = open_run(unfinished).rows(sql)
    copy = shutil.copytree(unfinished, tmp_path / "run")
    (file,) = copy.rglob(pattern)
    data = file.read_bytes().rstrip(b"\0")
    assert len(whole) == 20

    for length in [0, 1, 64, *random.Random(0).sample(range(len(data)), 8)]:
        file.write_bytes(data[:length])
        run = open_run(copy)
        part = run.rows(sql)
        assert part == whole[: len(part)]
        assert report_of(run)["notes"]


def test_opening_changes_nothing(unfinished):
    def listing():
        return {path: path.stat().st_mtime_ns for path in unfinished.rglob("*")}

    before = listing()
    report_of(open_run(unfinished))

    assert listing() == before
