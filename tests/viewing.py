"""Starts the real `stepscope view`, and drives its page in headless Chromium."""

import contextlib
import json
import signal
import subprocess
import sys
import urllib.parse
import urllib.request


@contextlib.contextmanager
def served(path, *options):
    """Yields the address that the command prints. It must end cleanly on Ctrl-C."""
    command = [sys.executable, "-m", "stepscope", "view", path, "--port", 0, "--no-browser"]
    with subprocess.Popen(
        [*map(str, command), *map(str, options)],
        stdout=subprocess.PIPE,
        text=True,
        # A shell starts background jobs with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as server:
        try:
            address = server.stdout.readline().strip()
            assert address.startswith("http://")
            yield address
        finally:
            server.send_signal(signal.SIGINT)
            try:
                server.wait(30)
            finally:
                server.kill()


def fetch(address, route, **parameters):
    """What the page would get from `/_data/ROUTE`."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{address}_data/{route}?{urllib.parse.urlencode(parameters)}") as reply:
        body = reply.read().decode()
    return body if "csv" in parameters else json.loads(body)


def settle(page):
    """Waits until the page has shown everything that it asked the server for."""
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    page.wait_for_selector("body[aria-busy=false]", state="attached")


def view_of(page):
    return dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(page.url).fragment))


def column(page, table, key):
    return page.locator(f"#{table} td[data-key='{key}']").all_text_contents()
