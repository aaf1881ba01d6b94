"""A dump's rows about memory: blocks, snapshots and refusals."""

from __future__ import annotations

from stepscope.report.export.memscope_rows import FREE, INSTANT, MALLOC, Rows, pointer
from stepscope.store.schema import FRAMEWORK_POOL

_TYPE = f"""CASE pool WHEN '{FRAMEWORK_POOL}' THEN 'PTA' WHEN 'workspace' THEN 'PTA'
    WHEN 'driver' THEN 'HAL' WHEN 'atb' THEN 'ATB' WHEN 'pinned' THEN 'HOST_PINNED' END"""

# The forms for which Insight has friendly names. Only its owner reveals the workspace pool.
_SOURCE = """CASE pool WHEN 'workspace' THEN 'PTA_WORKSPACE' WHEN 'driver' THEN 'CANN@UNKNOWN'
    ELSE type END"""
_ROLE = f"""CASE role WHEN 'weights' THEN 'model@weight' WHEN 'gradients' THEN 'model@gradient'
    WHEN 'optimizer state' THEN 'model@optimizer_state'
    ELSE if(pool = '{FRAMEWORK_POOL}' AND (op IS NOT NULL OR operator IS NOT NULL
                                          OR block IN (SELECT block FROM accesses)),
            'ops@aten', NULL) END"""
_WASTE = """nullif(concat_ws(',', if(early, 'early_allocation', NULL),
    if(late, 'late_deallocation', NULL), if(idle, 'temporary_idleness', NULL)), '')"""


def choose_blocks(rows: Rows) -> None:
    """Makes `dump_blocks`. What happened between windows is moved to their edges, as a shadow."""
    rows.run.execute(
        f"""CREATE OR REPLACE TEMP TABLE dump_blocks AS
        SELECT b.*, {_TYPE} AS type, row_number() OVER (ORDER BY block) AS id,
            greatest(alloc_ns, first.opens) AS shown_alloc_ns,
            coalesce(older, false) OR alloc_ns < first.opens AS shadow_alloc,
            if(free_ns >= last.closes, last.closes + 1, free_ns) AS shown_free_ns,
            free_ns >= last.closes AS shadow_free
        FROM (FROM blocks WHERE alloc_ns IS NOT NULL AND size_bytes > 0) b
            ASOF JOIN dump_windows first ON alloc_ns < first.closes
            ASOF LEFT JOIN dump_windows last ON free_ns >= last.opens
        WHERE type IS NOT NULL AND coalesce(free_ns >= first.opens, true)
            AND list_contains($devices, device)""",
        devices=rows.devices,
    )
    # Some sources give no addresses, and blocks pair by them.
    rows.run.execute("UPDATE dump_blocks SET address = id WHERE address IS NULL")


def add_blocks(rows: Rows) -> None:
    wanted = [
        e for e, name in (("MALLOC", "alloc"), ("FREE", "free")) if name in rows.options.events
    ]
    if not wanted or not rows.run.has("blocks"):
        return
    used = "if(shadow OR type = 'HAL', NULL, coalesce(allocated, level))"
    attr = rows.attr(
        allocation_id="id",
        addr=pointer("address"),
        size="abs(change)",
        total=f"if({used} IS NULL, NULL, coalesce(reserved, reserved_bytes, {used}))",
        used=used,
        owner="owner",
        inefficient_type="waste",
        shadow="if(shadow, 'true', NULL)",
    )
    same = "id, type, thread, device, pool, address"
    rows.add(
        f"""WITH changes AS (
            SELECT {same}, 'MALLOC' AS event, shown_alloc_ns AS time_ns, {MALLOC} AS tie,
                size_bytes AS change, shadow_alloc AS shadow, allocated_at_alloc AS allocated,
                reserved_at_alloc AS reserved, coalesce(stack, forward_stack) AS stack, block,
                {_owner(rows)} AS owner, {_waste(rows)} AS waste
            FROM dump_blocks LEFT JOIN dump_owners USING (block) LEFT JOIN dump_waste USING (block)
            UNION ALL SELECT {same}, 'FREE', shown_free_ns,
                if(shown_free_ns > shown_alloc_ns, {FREE}, {INSTANT}), -size_bytes, shadow_free,
                allocated_at_free, reserved_at_free, free_stack, NULL, NULL, NULL
            FROM dump_blocks WHERE free_ns IS NOT NULL)
        SELECT time_ns, tie, id AS serial, event, type, thread, device, address, stack, block,
            {attr} AS attr
        FROM (SELECT *, sum(change) OVER (PARTITION BY device, pool ORDER BY time_ns, tie, id
                                          ROWS UNBOUNDED PRECEDING) AS level FROM changes)
            ASOF LEFT JOIN (SELECT device, pool, time_ns, reserved_bytes FROM pool_totals
                            WHERE reserved_bytes IS NOT NULL) USING (device, pool, time_ns)
        WHERE list_contains($wanted, event)""",
        wanted=wanted,
    )


def _owner(rows: Rows) -> str:
    """Makes `dump_owners`, and returns SQL for a block's owner."""
    if not rows.options.owners:
        rows.run.execute("CREATE OR REPLACE TEMP VIEW dump_owners AS SELECT NULL::BIGINT AS block")
        return "if(pool = 'workspace', 'PTA_WORKSPACE', NULL)"
    from stepscope.analysis.memory.owners import create_block_owners

    create_block_owners(rows.run)
    rows.run.execute(
        "CREATE OR REPLACE TEMP VIEW dump_owners AS SELECT block, role, labels FROM block_owners"
    )
    return f"concat_ws('@', {_SOURCE}, {_ROLE}, nullif(labels, ''))"


def _waste(rows: Rows) -> str:
    """Makes `dump_waste`, and returns SQL for a block's labels."""
    if not (rows.options.waste and rows.run.has("accesses")):
        rows.run.register("dump_waste", {"block": [-1]})
        return "NULL::VARCHAR"
    from stepscope.analysis.memory.waste.verdict import waste_labels

    rows.run.register("dump_waste", waste_labels(rows.run))
    return _WASTE


def add_snapshots(rows: Rows) -> None:
    """The job's own, and one for each refusal."""
    attr = rows.attr(
        reserved="coalesce(reserved_bytes, allocated_bytes)",
        max_reserved="coalesce(most_reserved_bytes, most_allocated_bytes)",
        allocated="allocated_bytes",
        max_allocated="most_allocated_bytes",
        total="device_total_bytes",
        free="device_free_bytes",
        device_rate=_percent("device_total_bytes - device_free_bytes", "device_total_bytes"),
        reserved_rate=_percent("allocated_bytes", "coalesce(reserved_bytes, allocated_bytes)"),
    )
    rows.add(
        f"""SELECT time_ns, {INSTANT} AS tie, 0 AS serial, 'SNAPSHOT' AS event, 'SNAPSHOT' AS type,
            name, coalesce(device, $main) AS device, stack, {attr} AS attr
        FROM (FROM snapshots WHERE name IS DISTINCT FROM 'OOM_Snapshot' UNION ALL BY NAME
            SELECT r.time_ns, 'OOM_Snapshot' AS name, r.device,
                coalesce(r.stack, r.forward_stack) AS stack, r.device_free_bytes,
                (SELECT max(device_total_bytes) FROM snapshots s WHERE s.device = r.device)
                    AS device_total_bytes,
                coalesce(arg_max(allocated_bytes, t.time_ns), 0) AS allocated_bytes,
                arg_max(reserved_bytes, t.time_ns) AS reserved_bytes,
                coalesce(max(allocated_bytes), 0) AS most_allocated_bytes,
                max(reserved_bytes) AS most_reserved_bytes
            FROM refusals r LEFT JOIN (FROM pool_totals WHERE pool = $pool) t
                ON t.device = r.device AND t.time_ns <= r.time_ns
            WHERE {rows.in_window("r.time_ns")}
            GROUP BY r.time_ns, r.device, r.stack, r.forward_stack, r.device_free_bytes)""",
        main=rows.main_device,
        pool=FRAMEWORK_POOL,
    )


def _percent(part: str, whole: str) -> str:
    return f"printf('%.6f', 100.0 * ({part}) / nullif({whole}, 0))"


def add_refusals(rows: Rows) -> None:
    """The request, then the newest and the largest blocks that were live."""
    if not rows.options.oom_top_k or not rows.run.has("refusals"):
        return
    same = f"r.time_ns, {INSTANT} AS tie, 'OOM_DETAIL' AS event, r.device"
    trigger = rows.attr(func="coalesce(operator, 'malloc')", req_size="requested_bytes", flag="0")
    rows.add(
        f"""SELECT {same}, 1 AS serial, 'OOM_TRIGGER' AS type, 'OOM_Trigger' AS name,
            coalesce(stack, forward_stack) AS stack, {trigger} AS attr
        FROM refusals r WHERE {rows.in_window("r.time_ns")}"""
    )
    attr = rows.attr(pool="b.type", ptr=pointer("address"), size="size_bytes", timestamp="alloc_ns")
    lists = [
        ("OOM_RECENT_ALLOC", "OOM_RecentAlloc", "id DESC"),
        ("OOM_TOP_ALLOC", "OOM_TopAlloc", "size_bytes DESC, id"),
    ]
    for place, (kind, name, order) in enumerate(lists):
        number = f"row_number() OVER (PARTITION BY r.time_ns, r.device ORDER BY {order})"
        rows.add(
            f"""SELECT {same}, 1 + {place} * $most + {number} AS serial, '{kind}' AS type,
                '{name}' AS name, b.stack, {attr} AS attr
            FROM refusals r JOIN dump_blocks b ON b.device = r.device AND alloc_ns <= r.time_ns
                AND coalesce(free_ns, r.time_ns + 1) > r.time_ns
            WHERE {rows.in_window("r.time_ns")} QUALIFY {number} <= $most""",
            most=rows.options.oom_top_k,
        )
