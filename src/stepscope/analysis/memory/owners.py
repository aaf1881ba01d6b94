"""Gives every block an owner: a role, a module and the user's labels.

The recorder looks at models and optimizers only now and then. Other blocks are judged by where
they were made and freed, and by their likeness to those that were seen.
"""

from __future__ import annotations

from stepscope.analysis.memory.owners_stacks import create_stack_kinds
from stepscope.store.run import Run

ROLES = (
    "weights", "gathered weights", "gradients", "optimizer state", "buffers", "activations",
    "inputs", "temporaries", "other",
)  # fmt: skip

# Small tables that every selection of blocks shares.
_SHARED = {
    "seen_roles": """
        SELECT block, arg_min(role, (role = 'gradients', -time_ns)) AS role,
            arg_max(name, time_ns) AS name
        FROM roles GROUP BY block""",
    "seen_sites": """
        SELECT device, coalesce(stack, 0) AS stack, coalesce(requested_bytes, size_bytes) AS size,
            min(role) AS role, CASE WHEN count(DISTINCT name) = 1 THEN min(name) END AS name
        FROM blocks JOIN seen_roles USING (block) GROUP BY ALL""",
    "gradient_sizes": """
        SELECT size FROM seen_sites WHERE role IN ('weights', 'gradients')
        UNION SELECT coalesce(requested_bytes, size_bytes) FROM blocks
        WHERE stack IN (SELECT stack FROM stack_kinds WHERE role = 'weights')""",
    "module_paths": """
        SELECT module, coalesce(name, type) AS name FROM modules LEFT JOIN (
            SELECT address, arg_max(name, time_ns) AS name FROM module_names GROUP BY address
        ) USING (address)""",
    # Autograd's device threads run no Python of their own, so their blocks have no stack.
    "engine_threads": """
        SELECT DISTINCT thread FROM blocks
        WHERE stack IS NULL AND older IS NOT TRUE AND thread IS NOT NULL AND {recorded}""",
    "backward_calls": """
        SELECT op, start_ns, max(end_ns) OVER (ORDER BY start_ns) AS end_ns
        FROM operators WHERE in_backward AND NOT {recorded}""",
}

_PHASED = """
    SELECT b.*, k.role AS stack_role, CASE
        WHEN b.forward_stack IS NOT NULL OR k.backward
            OR b.thread IN (SELECT thread FROM engine_threads)
            OR b.op IN (SELECT op FROM backward_calls) THEN 'backward'
        WHEN b.module IS NOT NULL OR k.forward THEN 'forward'
        WHEN k.optimizer THEN 'optimizer' END AS phase
    FROM {source} b LEFT JOIN stack_kinds k USING (stack)"""

_OWNERS = """
WITH chosen AS ({chosen}),
passes AS (
    SELECT alloc_ns, phase FROM ({everything}) WHERE phase IN ('forward', 'backward')),
outside AS (
    SELECT c.block, p.phase AS next_phase, coalesce(c.free_ns > p.alloc_ns, true) AS reaches_it
    FROM (FROM chosen WHERE phase IS NULL) c ASOF JOIN passes p ON c.alloc_ns < p.alloc_ns),
input_stacks AS ({input_stacks}),
facts AS (
    SELECT c.*, r.role AS seen_role, r.name AS seen_name, s.role AS site_role, s.name AS site_name,
        o.next_phase, o.reaches_it,
        c.free_ns IS NOT NULL AND CASE WHEN c.free_stack IS NOT NULL THEN f.backward IS TRUE
            ELSE {recorded} OR coalesce(c.free_ns <= w.end_ns, NOT {has_calls}) END AS dies_in_pass,
        coalesce(c.free_ns > m.time_ns, c.free_ns IS NULL) AS outlives_step
    FROM chosen c
    LEFT JOIN seen_roles r USING (block)
    LEFT JOIN outside o USING (block)
    LEFT JOIN seen_sites s ON s.device = c.device AND s.stack = coalesce(c.stack, 0)
        AND s.size = coalesce(c.requested_bytes, c.size_bytes)
    LEFT JOIN stack_kinds f ON f.stack = c.free_stack
    ASOF LEFT JOIN backward_calls w ON coalesce(c.free_ns, 0) >= w.start_ns
    ASOF LEFT JOIN (SELECT time_ns FROM marks) m ON coalesce(c.alloc_ns, 0) <= m.time_ns),
judged AS (
    SELECT *, CASE
        WHEN stack_role = 'gathered weights' THEN stack_role
        WHEN seen_role IS NOT NULL THEN seen_role
        WHEN stack_role IS NOT NULL THEN stack_role
        WHEN phase = 'backward' THEN CASE WHEN NOT dies_in_pass AND (
            coalesce(requested_bytes, size_bytes) IN (FROM gradient_sizes)
            OR NOT EXISTS (FROM gradient_sizes)) THEN 'gradients' ELSE 'temporaries' END
        WHEN site_role IS NOT NULL AND stack IS NOT NULL AND outlives_step THEN site_role
        WHEN phase = 'optimizer' THEN 'temporaries'
        WHEN phase = 'forward' THEN
            CASE WHEN free_stack = stack THEN 'temporaries' ELSE 'activations' END
        WHEN next_phase = 'forward' AND reaches_it AND stack IN (FROM input_stacks) THEN 'inputs'
        WHEN dies_in_pass AND free_stack IS NOT NULL THEN 'activations'
        WHEN next_phase = 'backward' AND reaches_it AND free_ns IS NOT NULL THEN 'activations'
        WHEN free_stack = stack OR NOT reaches_it THEN 'temporaries'
        ELSE 'other' END AS role
    FROM facts),
stretches AS (
    SELECT thread, time_ns, labels FROM label_events WHERE action != 'tag'),
tags AS (
    SELECT block, arg_max(name, time_ns) AS tag FROM label_events WHERE action = 'tag' GROUP BY 1)
SELECT j.block, j.role,
    coalesce(seen_name, p.name, CASE WHEN site_role = j.role THEN site_name END) AS module_name,
    nullif(concat_ws('@', j.owner,
        CASE WHEN j.thread IN (FROM engine_threads) THEN caller.labels END, own.labels, tag
    ), '') AS labels
FROM judged j
LEFT JOIN module_paths p USING (module)
LEFT JOIN tags USING (block)
ASOF LEFT JOIN stretches own ON j.thread = own.thread AND j.alloc_ns >= own.time_ns
ASOF LEFT JOIN (FROM stretches WHERE thread NOT IN (FROM engine_threads)) caller
    ON j.alloc_ns >= caller.time_ns"""

# Lines whose tensors another line reads. Without operators: those that make one anew each time.
_READ_STACKS = """
    SELECT DISTINCT b.stack FROM accesses a
    JOIN (FROM blocks WHERE stack IN (SELECT stack FROM chosen WHERE phase IS NULL)) b USING (block)
    JOIN operators o ON o.op = a.op WHERE NOT a.is_write AND o.stack != b.stack"""
_RENEWED_STACKS = """
    SELECT stack FROM blocks GROUP BY stack
    HAVING count(*) > 1 AND 2 * count(free_ns) >= count(*)"""


def create_block_owners(run: Run, where: str = "true", name: str = "block_owners") -> None:
    """Make the temporary table `block_owners(block, role, module_name, labels)` for one process.

    `where` is a condition on `blocks`: judging a few blocks is much faster than judging all.
    """
    recorded = run.process.source is None
    create_stack_kinds(run)
    for table, query in _SHARED.items():
        run.execute(f"CREATE TEMP TABLE IF NOT EXISTS {table} AS {query.format(recorded=recorded)}")
    query = _OWNERS.format(
        chosen=_PHASED.format(source=f"(FROM blocks WHERE {where})"),
        everything=_PHASED.format(source="blocks"),
        input_stacks=_READ_STACKS if run.has("accesses") else _RENEWED_STACKS,
        recorded=recorded,
        has_calls=run.has("operators"),
    )
    run.execute(f"CREATE OR REPLACE TEMP TABLE {name} AS {query}")
