import json
import re
import resource
import subprocess
import sys

import pytest
from summary_runs import MARKUP, STEPS, leaking_run
from support import command, python

from stepscope.store.incidents import Ending
from stepscope.store.manifest import read_manifest, write_manifest


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return leaking_run(tmp_path_factory.mktemp("leak"))


@pytest.fixture(scope="module")
def written(run, tmp_path_factory):
    file = tmp_path_factory.mktemp("report") / "report.html"
    options = "--html", file, "--json", "--fail-on", "leak"
    return file, python("-X", "importtime", "-m", "stepscope", "report", run, *options)


def test_it_goes_with_json_and_fail_on_and_loads_no_server(written):
    file, done = written

    assert done.returncode == 3
    assert "leak" in [finding["kind"] for finding in json.loads(done.stdout)["findings"]]
    assert list(file.parent.iterdir()) == [file]
    assert "stepscope.viewer.markup" in done.stderr
    assert not re.search("starlette|uvicorn", done.stderr)


def test_the_file_stands_alone_in_light_and_dark(open_page, written):
    file, done = written
    page = open_page(file.as_uri())

    summaries = [finding["summary"] for finding in json.loads(done.stdout)["findings"]]
    assert page.locator(".finding .what b").all_text_contents() == summaries
    assert MARKUP in page.text_content("#findings")
    assert page.locator("script, img, a, iframe, [src]").count() == 0
    assert not re.search(r"url\(|@import|https?:", file.read_text(encoding="utf-8"))
    bars = page.locator("#step-memory rect.blue")
    assert bars.count() == STEPS
    assert bars.last.bounding_box()["height"] > 50
    reds = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        reds.append(int(re.search(r"\d+", colour)[0]))
    assert reds[0] > 200 > 50 > reds[1]


def test_an_earlier_report_is_replaced(run, written, tmp_path):
    file = tmp_path / "again.html"
    file.write_bytes(written[0].read_bytes() + b"stale")

    assert command("report", run, "--html", file).returncode == 0
    assert file.read_bytes() == written[0].read_bytes()


@pytest.mark.parametrize(
    ("name", "cause"),
    [("mine.html", "not a stepscope report"), (".", "already exists"), ("no/a.html", "no folder")],
)
def test_nothing_else_is_overwritten(run, tmp_path, name, cause):
    (tmp_path / "mine.html").write_text("<!doctype html>mine")

    done = command("report", run, "--html", tmp_path / name)

    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr
    assert [file.read_text() for file in tmp_path.iterdir()] == ["<!doctype html>mine"]


def test_a_write_that_fails_halfway_leaves_the_earlier_report(run, written, tmp_path):
    file = tmp_path / "report.html"
    file.write_bytes(earlier := written[0].read_bytes())

    done = subprocess.run(
        [sys.executable, "-B", "-m", "stepscope", "report", run, "--html", file],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
        capture_output=True,
        text=True,
    )

    assert done.returncode == 2
    assert f"cannot write {file}" in done.stderr
    assert [entry.read_bytes() for entry in tmp_path.iterdir()] == [earlier]


def test_a_crash_is_shown_in_full_and_not_as_all_clear(tmp_path):
    run = leaking_run(tmp_path / "run")
    manifest = read_manifest(run)
    manifest.processes[0].ending = Ending(how="crashed", signal=11)
    write_manifest(run, manifest)

    command("report", run, "--html", tmp_path / "report.html")

    first = (tmp_path / "report.html").read_text(encoding="utf-8").split("<details")[1]
    assert 'data-kind="crash"' in first and "SIGSEGV" in first and "<dt>stack</dt>" in first
