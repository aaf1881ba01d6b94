"""The `view` command."""

from __future__ import annotations

import os
import sys

import click

from stepscope.cli.common import open_path, rank_workers, ray_option


@click.command()
@click.argument("path")
@click.option("--baseline", metavar="PATH", help="Compare with this run or profile.")
@click.option(
    "--port", type=click.IntRange(0, 65535), metavar="N", help="[8731, or the next that is free]"
)
@click.option(
    "--host",
    default="127.0.0.1",
    metavar="ADDRESS",
    help="Listen here. Any address but loopback gets a token.  [127.0.0.1]",
)
@click.option("--no-browser", is_flag=True, help="Only print the address.")
@ray_option
def view(
    path: str, baseline: str | None, port: int | None, host: str, no_browser: bool, ray: str | None
) -> None:
    """Show a run, a profile, a trace or a memory snapshot in the browser."""
    import threading
    import webbrowser

    from stepscope.viewer.app import create_app
    from stepscope.viewer.server import Listener

    listener = Listener(host, port)  # first, so that a busy port does not cost a long import
    app = create_app(
        path, baseline, lambda one: open_path(one, ray), listener.token, rank_workers(ray)
    )
    click.echo(listener.url)
    if "SSH_CONNECTION" in os.environ and not listener.token:
        tunnel = f"ssh -L {listener.port}:{listener.host}:{listener.port} SERVER"
        click.echo(f"To open it on your own machine, first run there: {tunnel}", err=True)
    click.echo(f"Showing {path}. Press Ctrl-C to stop.", err=True)
    # With no screen, webbrowser would start a text browser in this terminal.
    has_screen = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & {
        *os.environ
    }
    if has_screen and not no_browser:
        threading.Thread(target=webbrowser.open, args=[listener.url], daemon=True).start()
    listener.serve(app)
