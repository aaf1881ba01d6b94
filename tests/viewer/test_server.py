"""The frame: who gets in, what is served, and the controls that every tab shares."""

import contextlib
import csv
import http.client
import io
import socket
import urllib.parse

import pytest
from summary_runs import FORMULA, MARKUP, overflowing_run
from support import command
from viewing import column, fetch, served, settle, view_of

from stepscope.viewer.app import _ROUTES


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return overflowing_run(tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def address(run):
    with served(run) as address:
        yield address


def get(address, path, **headers):
    """Always over loopback, and with the path exactly as it is written."""
    port = urllib.parse.urlsplit(address).port
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=90)) as server:
        server.request("GET", path, headers={k.replace("_", "-"): v for k, v in headers.items()})
        reply = server.getresponse()
        reply.text = reply.read().decode()
    return reply


def test_it_listens_on_loopback_and_needs_no_token(address):
    parts = urllib.parse.urlsplit(address)

    assert (parts.hostname, parts.query) == ("127.0.0.1", "")
    assert "default-src 'self'" in get(address, "/").headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:9", 200), ("[::1]", 200), ("other.test", 403), ("127.0.0.1.other.test", 403)],
)
def test_only_a_loopback_host_header_is_answered(address, host, status):
    assert [get(address, path, Host=host).status for path in ("/", "/_data/cards")] == [status] * 2


def test_another_site_cannot_read_the_data(address):
    assert get(address, "/_data/cards", Sec_Fetch_Site="cross-site").status == 403


def test_any_other_address_needs_its_token(run):
    with served(run, "--host", "0.0.0.0") as address:
        query = urllib.parse.urlsplit(address).query
        for path in ("/", "/_data/cards", "/js/main.js", "/?token=wrong", "/?token=%C3%A9"):
            assert get(address, path).status == 403
        cookie = get(address, f"/?{query}").headers["Set-Cookie"]

        assert "HttpOnly" in cookie
        assert get(address, "/_data/cards", Cookie=cookie.partition(";")[0]).status == 200
        assert get(address, "/_data/cards", Cookie=cookie.partition(";")[0] + "x").status == 403


def test_no_file_is_served_but_the_pages_own(address, run):
    manifest = next(run.glob("*.json"))
    paths = ["/../app.py", "/%2e%2e/app.py", "/js/..%2f..%2fapp.py", "/_data/../../app.py", "/%00"]
    paths += [str(manifest), f"/{manifest}", f"/{manifest.name}", "/js/"]

    assert get(address, "/js/main.js").status == 200
    assert {path: get(address, path).status for path in paths} == dict.fromkeys(paths, 404)


def assert_one_message(done, cause):
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr


def test_a_busy_port_gets_one_message(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = command("view", run, "--port", port, "--no-browser", timeout=90)

    assert_one_message(done, f"port {port} is in use")


def test_a_bad_path_gets_one_message(tmp_path):
    done = command("view", tmp_path / "absent", "--port", 0, "--no-browser", timeout=90)

    assert_one_message(done, "absent")


@pytest.mark.parametrize(
    "path",
    [
        "card?card=9-cpu", "card?base=nothing", "steps?from=abc", "steps?to=nan", "stack?id=1e99",
        "summary/page?lang=xx", "overflow/call?call=inf", "overflow/calls?page=first",
    ],
)  # fmt: skip
def test_a_bad_parameter_is_the_requests_fault(address, path):
    reply = get(address, f"/_data/{path}")

    assert reply.status == 400
    assert "error" in reply.text


@pytest.mark.parametrize("value", ["", "-1", "4e18", "'\";%\\\0"])
def test_no_route_fails_on_odd_parameters(address, value):
    names = "from to width page length sort id call at block address search name min max op task"
    query = urllib.parse.urlencode(dict.fromkeys(names.split(), value))
    statuses = {route: get(address, f"/_data/{route}?{query}").status for route in _ROUTES}

    assert {route for route, status in statuses.items() if status not in (200, 400)} == set()


def test_names_stay_text_in_the_page_and_in_csv_cells(open_page, address):
    page = open_page(address, tab="overflow", call=2)
    rows = csv.DictReader(io.StringIO(fetch(address, "overflow/calls", csv=1)))

    assert column(page, "calls", "name")[1:3] == [MARKUP, FORMULA]
    assert page.locator("#tab img").count() == 0
    assert [row["Call"] for row in rows][1:3] == [MARKUP, f"'{FORMULA}"]


def test_language_and_theme_switch_and_back_undoes_each(open_page, address):
    def state():
        settle(page)
        red = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
        return page.text_content("#tab h2"), "dark" if int(red) < 128 else "light"

    page = open_page(address)
    states = [state()]
    for control in ("#language", "#theme", "nav a >> nth=-1"):
        page.click(control)
        states.append(state())

    assert states[:3] == [("Findings", "light"), ("发现", "light"), ("发现", "dark")]
    assert view_of(page) == {"tab": "overflow", "lang": "zh", "theme": "dark"}
    page.reload()
    assert state() == states.pop()
    while states:
        page.go_back()
        assert state() == states.pop()
