"""From a finding to the views that prove it."""

from __future__ import annotations

from stepscope.analysis.findings import Finding
from stepscope.store.schema import FRAMEWORK_POOL
from stepscope.viewer.markup import View
from stepscope.viewer.opened import Card
from stepscope.viewer.tabs.summary.subject import Subject, view_of

Span = tuple[int, int]


def proofs_of(subject: Subject, finding: Finding) -> list[tuple[str, View]]:
    t, card = subject.t, _card_of(subject, finding) or subject.card
    origin = finding.data.get("origin")
    if finding.kind == "overflow" and isinstance(origin, dict):
        return [(t("Origin", "源头"), view_of(card, "overflow", call=origin["call"]))]
    if finding.kind == "hang":  # its proof is the stacks, which the finding itself shows
        return [(t("Memory until then", "此前的内存"), view_of(card, "memory"))]
    span = _span(card, finding)
    if finding.kind == "leak":
        growth = t("Growth", "增长"), view_of(card, "memory", span)
        blocks = t("Unfreed blocks", "未释放的块"), view_of(card, "blocks", span, unfreed=1)
        return [growth, blocks] if finding.address is not None else [growth]
    if finding.kind == "oom":
        refused = card.run.value(
            """SELECT min(time_ns)
            FROM refusals r LEFT JOIN sites s ON s.stack = coalesce(r.forward_stack, r.stack)
            WHERE (device, file, line) IS NOT DISTINCT FROM
                ($device::VARCHAR, $file::VARCHAR, $line::BIGINT)""",
            file=finding.file,
            line=finding.line,
            device=finding.device,
        )
        at = "peak" if refused is None else min(refused - card.origin_ns, card.duration_ns)
        return [(t("Blocks then", "当时的内存块"), view_of(card, "blocks", at=at))]
    if finding.address is not None:
        block = _block(card, finding, span)
        keys = {"address": hex(finding.address)} if block is None else {"block": block}
        return [(t("Block", "内存块"), view_of(card, "blocks", None, **keys))]
    if finding.kind in ("waste", "corruption"):
        return [(t("Peak", "峰值"), view_of(card, "blocks", at="peak"))]
    operators = t("Operators", "算子"), view_of(card, "operators")
    if not (card.run.has("operators") or card.run.has("device_tasks")):
        return [operators]  # which also has the profiler's own summary of steps
    return [(t("Timeline", "时间线"), view_of(card, "timeline", span)), operators]


def _card_of(subject: Subject, finding: Finding) -> Card | None:
    opened, origin = subject.card.opened, subject.origin_of(finding)

    def closeness(card: Card) -> tuple[bool, ...]:
        process = opened.run.manifest.processes[card.number]
        return process.pid == finding.pid, process.origin == origin, card.device == finding.device

    ranks = [process.rank for process in opened.run.manifest.processes]
    cards = [card for card in opened.cards() if ranks[card.number] == finding.rank]
    return max(cards, key=closeness, default=None)


def _span(card: Card, finding: Finding) -> Span | None:
    # The steps of another loop, such as an evaluation, have numbers of their own.
    if finding.steps is None or (finding.kind == "leak" and " (from " in finding.summary):
        return None
    is_profiled = finding.kind == "bottleneck" and card.run.has("timed_steps")
    start, end = card.run.rows(
        f"""SELECT min(start_ns), max(end_ns) FROM {"timed_steps" if is_profiled else "steps"}
        WHERE step BETWEEN $first AND $last""",
        first=finding.steps[0],
        last=finding.steps[1],
    )[0]
    return None if start is None or end is None else (start, end)


def _block(card: Card, finding: Finding, span: Span | None) -> int | None:
    """Addresses are reused, so the line, the size and the steps must agree too."""
    if finding.kind == "corruption" and (
        noticed := card.run.value(
            "SELECT min(time_ns) FROM corruptions WHERE address + first_offset = $address",
            address=finding.address,
        )
    ):
        span = noticed, noticed
    start, end = span or (0, 2**62)
    block: int | None = card.run.value(
        """SELECT block FROM blocks LEFT JOIN sites USING (stack)
        WHERE device = $device AND pool = $pool
            AND $address::HUGEINT - address BETWEEN 0 AND size_bytes - 1
            AND coalesce(alloc_ns <= $end, true) AND coalesce(free_ns >= $start, true)
        ORDER BY address = $address AND size_bytes = $size DESC, line = $line DESC NULLS LAST,
            operator = $operator DESC NULLS LAST, block LIMIT 1""",
        device=finding.device,
        pool=FRAMEWORK_POOL,
        address=finding.address,
        size=finding.bytes,
        line=finding.line,
        operator=finding.operator,
        start=start,
        end=end,
    )
    return block
