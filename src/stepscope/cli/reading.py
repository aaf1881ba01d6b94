"""Commands that read a run: `report` and `query`."""

from __future__ import annotations

import sys

import click

from stepscope.cli.common import fail_on_option, open_path, show_findings


@click.command()
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
@fail_on_option
def report(path: str, as_json: bool, fail_on: str | None) -> None:
    """Print the findings of a run."""
    sys.exit(show_findings(path, fail_on, as_json=as_json))


@click.command()
@click.argument("path")
@click.argument("sql", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array of rows.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def query(path: str, sql: str | None, as_json: bool, as_csv: bool) -> None:
    """Ask a run's tables in DuckDB's SQL. Without SQL, list them.

    \b
    stepscope query RUN "select device, max(allocated_bytes) from pool_totals group by 1"
    """
    from stepscope.report import query as output

    if as_json and as_csv:
        raise click.UsageError("give --json or --csv, not both.")
    run = open_path(path)
    if sql is None:
        output.print_tables(run)
    else:
        output.print_answer(run, sql, "json" if as_json else "csv" if as_csv else "table")
