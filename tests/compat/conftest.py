import csv
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import python, write_script


@dataclass
class Workplace:
    """A folder in which scripts and the command run."""

    folder: Path

    def script(self, source, name="train.py"):
        return write_script(self.folder, source, name)

    def python(self, *arguments, env=None, status=0) -> subprocess.CompletedProcess:
        done = python(*arguments, cwd=self.folder, env=env)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def msmemscope(self, *arguments, **options):
        return self.python("-m", "msmemscope", *arguments, **options)

    def file(self, pattern):
        (path,) = self.folder.glob(pattern)
        return path

    def rows(self, pattern="*/msmemscope_*_ascend/device_*/dump/memscope_dump_*.csv"):
        with self.file(pattern).open(newline="") as file:
            return list(csv.DictReader(file))


@pytest.fixture
def place(tmp_path):
    return Workplace(tmp_path)
