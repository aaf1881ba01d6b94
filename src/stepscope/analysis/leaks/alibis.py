"""Reasons why memory that grew through a loop is still no leak."""

from __future__ import annotations

import re

from stepscope.analysis.leaks.loops import Loop
from stepscope.analysis.leaks.suspects import OF_SITE, Suspect
from stepscope.store.run import Run

# Nobody keeps memory in these ways on purpose.
ACCIDENTS = ("graph", "view", "exception", "cycle", "hook")

_COMPREHENSION = re.compile(r"[\[({].*\bfor\b.+\bin\b")
_APPENDING = re.compile(r"\b(cat|concat\w*|[hv]stack|resize_)\(")


def has_alibi(run: Run, suspect: Suspect, loops: list[Loop]) -> bool:
    growth, holder = suspect.site.growth, suspect.holder
    if growth.sawtooth:
        return not (holder and holder.cause == "cycle") and _collected_on_request(run, suspect)
    if growth.replaced and _follows_the_input(run, suspect):
        return True
    if _used_up(run, suspect):
        return True
    return suspect.cause not in ACCIDENTS and _is_preparation(suspect, loops)


def _collected_on_request(run: Run, suspect: Suspect) -> bool:
    """A program that drops an object and calls gc.collect() is freeing it, in its own way."""
    return bool(
        run.value(
            f"""SELECT bool_and(coalesce(code, '') LIKE '%collect(%')
            FROM (SELECT DISTINCT free_stack AS stack FROM blocks WHERE {OF_SITE} AND by_collector)
            JOIN stacks USING (stack) WHERE depth = 0""",
            **suspect.where,
        )
    )


def _follows_the_input(run: Run, suspect: Suspect) -> bool:
    """Batches sorted by length make each block bigger than the last, as a growing cache does.

    But a cache is made from its own last version, and longer batches enlarge temporaries too.
    """
    own = f"(SELECT * FROM blocks WHERE {OF_SITE})"
    if suspect.operator and run.has("accesses"):
        feeds_itself = run.value(
            f"""SELECT count(*) > 0 FROM {own} AS new JOIN accesses USING (op)
            JOIN {own} AS old ON old.block = accesses.block AND old.block < new.block""",
            **suspect.where,
        )
    else:
        code = run.value(
            "SELECT code FROM stacks WHERE stack = $stack AND depth = 0", stack=suspect.site.stack
        )
        feeds_itself = _APPENDING.search(code or "")
    if feeds_itself:
        return False
    loop = suspect.site.loop
    return bool(
        run.value(
            """SELECT count(*) FROM (
                SELECT stack FROM blocks WHERE device = $device AND stack <> $stack
                    AND alloc_ns BETWEEN $start AND $end
                GROUP BY stack HAVING count(*) >= 5 AND min(size_bytes) < max(size_bytes)
                    AND corr(size_bytes, alloc_ns - $start) > 0.6)""",
            start=int(loop.starts[0]),
            end=loop.end_ns,
            **suspect.where,
        )
    )


def _used_up(run: Run, suspect: Suspect) -> bool:
    """The loop was one computation: an unrolled sequence, or the tokens of one generate()."""
    holder, loop = suspect.holder, suspect.site.loop
    after = run.rows(
        f"""SELECT count(*) AS kept, count(free_ns) AS freed,
            count(free_ns) FILTER (free_stack IS NULL AND device <> 'cpu' OR free_stack IN (
                SELECT stack FROM stacks WHERE function = '_engine_run_backward')) AS in_backward
        FROM blocks WHERE {OF_SITE} AND alloc_ns <= $end AND coalesce(free_ns, $end) >= $end""",
        end=loop.end_ns,
        **suspect.where,
    )[0]
    if 2 * after.in_backward > after.kept:
        return True
    if loop.marked or after.freed < after.kept:
        return False
    if holder and holder.in_library and holder.scope:
        # A library's own loop, unless it only schedules the user's code, as asyncio does.
        return bool(
            run.value(
                """SELECT min(depth) FILTER (is_user) > min(depth) FILTER (function = $function)
                FROM stacks WHERE stack = $stack""",
                function=holder.scope.rpartition(".")[2],
                stack=suspect.site.stack,
            )
        )
    return (suspect.site.growth.replaced or not holder) and bool(
        run.value(
            "SELECT count(*) FROM stacks WHERE stack = $stack AND function LIKE '%generate%'",
            stack=suspect.site.stack,
        )
    )


def _is_preparation(suspect: Suspect, loops: list[Loop]) -> bool:
    """Loading a data set, or computing features for the loop that follows, grows by design."""
    loop = suspect.site.loop
    if loop.marked:
        return False
    if suspect.cause == "parameter" and not loop.is_main:
        return True
    if _COMPREHENSION.search(suspect.line.code or ""):
        return True
    return any(
        other.starts[-1] > loop.end_ns and other.starts[0] > loop.starts[len(loop) // 2]
        for other in loops
        if other.marked or other.is_main or len(other) >= 5
    )
