"""A job that is still running, and has already lost its oldest detail."""

import json
import os
import subprocess
import sys

from support import write_script
from viewing import fetch, served

SOURCE = """
    import itertools, time, torch, stepscope
    stepscope.start("run")
    weight = torch.ones(100)
    for step in itertools.count(1):
        weight * 2
        if step == 30:
            torch.empty(3 << 20)
        stepscope.step()
        if step == 20_000:
            print(flush=True)
        if step > 20_000:
            time.sleep(0.001)
"""


def test_summary_has_the_whole_history_and_every_tab_opens(open_page, tmp_path):
    command = [sys.executable, write_script(tmp_path, SOURCE)]
    environment = {**os.environ, "STEPSCOPE_MAX_SIZE": "2MiB"}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as job:
        try:
            job.stdout.readline()
            with served(tmp_path / "run") as address:
                text = json.dumps(fetch(address, "summary/page"))
                for tab in ("summary", "memory", "blocks", "timeline", "operators"):
                    open_page(address, tab=tab).close()
        finally:
            job.kill()

    assert "Old detail was dropped" in text
    assert "steps 1-" in text
    assert "its peak: 12" in text
