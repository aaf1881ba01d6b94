import pytest
from support import KiB, python, record, report_of, write_script

from stepscope.store.run import open_run

pytestmark = pytest.mark.job

TWO_WINDOWS = """
    import os, torch, stepscope
    stepscope.step()
    before = torch.ones(5)
    for size in (64, 128):
        stepscope.start()
        kept = []
        for _ in range(8):
            kept.append(torch.ones(size, 256))
            stepscope.step()
        print(stepscope.stop())
        torch.ones(999)
    print([name for name in os.environ if name.startswith("STEPSCOPE_ACTIVE")])
"""


def test_each_window_is_a_run_and_is_reported(tmp_path):
    done = python(write_script(tmp_path, TWO_WINDOWS), cwd=tmp_path)

    *folders, variables = done.stdout.splitlines()
    assert folders == [str(tmp_path / "stepscope-runs" / name) for name in ("0001", "0002")]
    rates = [report_of(open_run(folder))["findings"][0]["bytes"] for folder in folders]
    assert rates == [64 * KiB, 128 * KiB]
    assert (done.returncode, done.stderr.count("LEAK"), variables) == (0, 2, "[]")


def test_under_the_launcher_there_is_one_run_and_one_report(tmp_path):
    job = record(tmp_path, TWO_WINDOWS)

    assert job.stdout.splitlines()[:2] == [str(job.folder)] * 2
    assert job.stderr.count("stepscope view") == 1
    assert not (tmp_path / "stepscope-runs").exists()


@pytest.mark.parametrize(("ending", "status"), [("", 3), ("raise SystemExit(9)", 9)])
def test_script_that_never_stops_is_reported_and_obeys_the_variables(tmp_path, ending, status):
    script = write_script(
        tmp_path,
        f"""
        import torch, stepscope
        stepscope.start()
        kept = []
        for _ in range(8):
            kept.append(torch.ones(64, 256))
        {ending}
        """,
    )

    done = python(
        script, cwd=tmp_path, env={"STEPSCOPE_FAIL_ON": "leak", "STEPSCOPE_OUTPUT": "out"}
    )

    assert done.returncode == status
    assert "LEAK" in done.stderr and "stepscope view out" in done.stderr


def test_import_is_light():
    check = "import sys, stepscope.cli.main; stepscope.step(); print(*sys.modules)"

    assert not {"torch", "duckdb", "pyarrow", "numpy"} & {*python("-c", check).stdout.split()}


def test_help_is_light():
    done = python("-X", "importtime", "-m", "stepscope", "--help")

    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "Commands:" in done.stdout and "click" in imported
    assert not {"torch", "duckdb", "pyarrow", "numpy"} & imported
