"""From a stack to the user's own line."""

from __future__ import annotations

from dataclasses import dataclass

from stepscope.store.run import Run


@dataclass(frozen=True)
class Line:
    file: str | None = None
    line: int | None = None
    code: str | None = None

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "an unknown line"

    def __str__(self) -> str:
        return f"{self.place}   {self.code}" if self.code else self.place


def line_of(run: Run, stack: int | None) -> Line:
    row = run.row("SELECT file, line, code FROM sites WHERE stack = $stack", stack=stack)
    return Line(*row) if row else Line()


def around_compiled(run: Run, stack: int | None) -> dict[str, str]:
    """The `from` line. Compiled code stands at its function's header, so its caller says more."""
    frames = run.rows(
        """SELECT file, line, code FROM stacks WHERE stack = $stack AND is_user AND depth > (
            SELECT min(depth) FROM stacks WHERE stack = $stack AND file LIKE '%torch/_dynamo/%')
        AND NOT EXISTS (FROM sites WHERE stack = $stack AND NOT regexp_matches(code, '^(def |@)'))
        ORDER BY depth LIMIT 2""",
        stack=stack,
    )
    if len(frames) < 2 or not frames[0].code:
        return {}
    return {"from": f"{Line(*frames[1])}   (compiled, so no line inside is known)"}


def within_library(run: Run, stack: int | None) -> dict[str, str]:
    """The `in` line of a finding, where the user's line only calls a library, such as a Trainer."""
    row = run.row(
        """SELECT regexp_extract(file, '.*-packages/(.*)', 1) AS path, line, code FROM stacks
        WHERE stack = $stack AND path <> ''
            AND NOT regexp_matches(path, '^(torch(_npu)?|stepscope|IPython)/')
            AND depth < (SELECT min(depth) FROM stacks WHERE stack = $stack AND is_user)
        ORDER BY depth LIMIT 1""",
        stack=stack,
    )
    return {"in": str(Line(*row))} if row else {}
