"""Real processes that die."""

import os
import signal
import socket
import sys

import pytest
from support import MiB, command, line_of, record, report_of, write_script

from stepscope.store.ascend_logs import error_code, is_acl_error, last_errors
from stepscope.store.run import open_run

NO_CORE = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
PLOG = "[{}] RUNTIME({},python3):2025-03-01-10:00:{:02d}.599.074 [api_c.cc:33]{}\n"


@pytest.mark.job
def test_segfault_gives_the_line_step_operator_and_owners_and_forks_are_no_crashes(tmp_path):
    job = record(
        tmp_path,
        f"""
        {NO_CORE}
        import ctypes, os, stepscope, torch
        kept = torch.ones(1 << 20)
        if os.fork() == 0:
            torch.ones(4)
            os._exit(0)
        os.wait()
        for _ in range(3):
            torch.tanh(kept)
            stepscope.step()
        ctypes.string_at(0)  # culprit
        """,
    )
    assert job.returncode == -signal.SIGSEGV
    (crash,) = [process["crash"] for process in job.report["processes"] if process["crash"]]
    assert (crash["signal"], crash["file"], crash["line"]) == ("SIGSEGV", "train.py", job.line())
    assert (crash["last_step"], crash["operator"]) == (3, "aten::tanh")
    assert sum(crash["owners"]["cpu"].values()) == 4 * MiB
    assert "CRASH" in job.stderr and "no findings" not in job.stderr


@pytest.mark.job
def test_killed_rank_is_told_from_the_one_that_torchrun_then_terminated(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, time, torch
        torch.ones(8)  # culprit
        open(f"ready{os.environ['RANK']}", "w").close()
        while os.environ["RANK"] == "0" or not os.path.exists("ready0"):
            time.sleep(0.1)
        os.kill(os.getpid(), 9)
        """,
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    where = ["--master-addr", "127.0.0.1", "--master-port", port]
    command("run", "-o", "run", "--", *torchrun, *where, script, cwd=tmp_path)

    report = report_of(open_run(tmp_path / "run"))
    survivor, crash = (process["crash"] for process in report["processes"])
    assert survivor is None
    assert (crash["signal"], crash["first"], crash["line"]) == ("SIGKILL", True, line_of(script))
    assert not crash["stack_is_exact"]
    (order,) = [note for note in report["notes"] if note.startswith("First to die: rank 1")]
    assert "Then rank 0" in order and "terminated by torchrun" in order


@pytest.mark.job
def test_uncaught_acl_error_quotes_the_logs_and_the_run_keeps_the_quotes(tmp_path):
    plog = tmp_path / "ascend" / "debug" / "plog"
    plog.mkdir(parents=True)
    job = record(
        tmp_path,
        f"""
        import os, torch
        torch.ones(8)
        with open(f"{plog}/plog-{{os.getpid()}}_20250301100000599.log", "w") as log:
            log.write({PLOG!r}.format("ERROR", os.getpid(), 1, "aicore exception"))
        raise RuntimeError("ACL stream synchronize failed, error code:507015")  # culprit
        """,
        env={"ASCEND_PROCESS_LOG_PATH": str(tmp_path / "ascend")},
    )
    next(plog.iterdir()).unlink()
    crash = job.report["processes"][0]["crash"]
    assert (crash["acl_code"], crash["line"]) == (507015, job.line())
    assert [line.rpartition("]")[2] for line in crash["acl_errors"]] == ["aicore exception"]


def test_only_this_lifes_last_errors_are_quoted(tmp_path):
    (plog := tmp_path / "debug" / "plog").mkdir(parents=True)
    errors = [PLOG.format("ERROR", 71, second, f"e{second}") for second in range(15)]
    (plog / "plog-71_2.log").write_text("".join(errors) + PLOG.format("INFO", 71, 16, "bye"))
    (plog / "plog-711_2.log").write_text(PLOG.format("ERROR", 711, 20, "another process"))
    (plog / "plog-71_1.log").write_text(PLOG.format("ERROR", 71, 21, "an earlier life"))
    os.utime(plog / "plog-71_1.log", (0, 0))

    assert last_errors(tmp_path, 71, since_ns=10**18) == [line.strip() for line in errors[5:]]


def test_acl_errors_are_told_from_other_exceptions():
    message = "NPU function error: c10_npu::acl::AclrtSynchronizeStream(s), error code is 507011"
    assert is_acl_error(message) and error_code(message) == 507011
    assert not is_acl_error("ValueError: the oracleQuery gave error code 123456")


@pytest.mark.job
def test_abort_before_the_first_tensor_still_gives_its_line(tmp_path):
    job = record(tmp_path, f"{NO_CORE}\nimport os, torch\nos.abort()  # culprit\n")
    assert f"signal 6 (Aborted), at train.py:{job.line()}" in job.report["notes"][0]
