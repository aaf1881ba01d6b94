"""Small runs for the viewer's Summary and Overflow tabs, and for the one-file report."""

from built_run import build_run
from support import MiB

START, STEP_NS, STEPS = 1_700_000_000_000_000_000, 10_000_000, 12
MARKUP = '<img src=x onerror="document.title=1">'
FORMULA = "=cmd()"


def frames(**codes):
    """One stack of one frame for each function. Stack N is at line 10 N of train.py."""
    rows = [
        {
            "stack": n,
            "depth": 0,
            "file": "train.py",
            "line": 10 * n,
            "function": name,
            "code": code,
            "is_user": True,
        }
        for n, (name, code) in enumerate(codes.items(), 1)
    ]
    return {"stacks": rows, "sites": rows}


def leaking_run(folder):
    """8 MiB of weights. Each step keeps 1 MiB, and borrows 4 MiB. The last is refused 1 GiB."""
    steps, blocks, totals = [], [], []

    def allocate(size, stack, at, freed=None):
        n = len(blocks)
        where = {"block": n, "device": "cpu", "pool": "framework", "address": (n + 1) * 16 * MiB}
        blocks.append(
            where | {"size_bytes": size, "stack": stack, "alloc_ns": at, "free_ns": freed}
        )

    allocate(8 * MiB, 1, START)
    for step in range(1, STEPS + 1):
        start = START + step * STEP_NS
        steps.append({"step": step, "start_ns": start, "end_ns": start + STEP_NS, "marked": True})
        allocate(MiB, 2, start + 100)
        allocate(4 * MiB, 3, start + 200, start + 300)
    changes = [(block["alloc_ns"], block["size_bytes"]) for block in blocks]
    changes += [(block["free_ns"], -block["size_bytes"]) for block in blocks if block["free_ns"]]
    held = 0
    for time, change in sorted(changes):
        held += change
        totals.append(
            {"time_ns": time, "device": "cpu", "pool": "framework", "allocated_bytes": held}
        )
    refused = START + STEPS * STEP_NS + 250
    build_run(
        folder,
        steps=steps,
        blocks=blocks,
        pool_totals=totals,
        roles=[{"time_ns": START, "block": 0, "role": "weights", "name": "encoder"}],
        refusals=[{"time_ns": refused, "device": "cpu", "requested_bytes": 1024 * MiB, "stack": 3}],
        corruptions=[
            {
                "time_ns": START + 3 * STEP_NS + 250,
                "watch": MARKUP,
                "device": "cpu",
                "address": 16 * MiB,
                "size_bytes": 8 * MiB,
                "operator": "my::kernel",
                "between": False,
                "stack": 3,
                "changed_bytes": 2,
                "first_offset": 64,
                "last_offset": 65,
                "before": "0000",
                "after": "ffff",
            }
        ],
        **frames(build="model = Model()", keep=f"kept.append({MARKUP})", work="y = f(x)"),
    )
    return folder


def overflowing_run(folder):
    """exp(12) exceeds float16 and reaches a parameter. Later, 1 / 0 reaches the host."""
    calls, tensors = [], []

    def call(number, operator, origin, stack, *described):
        calls.append(
            {
                "call": number,
                "time_ns": START + number,
                "operator": operator,
                "origin": origin,
                "stack": stack,
            }
            | {"kind": "operator", "phase": "forward", "device": "cpu"}
        )
        finite = {"has_nan": False, "has_pos_inf": False, "has_neg_inf": False}
        common = {
            "call": number,
            "dtype": "float16",
            "shape": "2,4",
            "is_output": True,
            "slot": "0",
        }
        tensors.extend(finite | common | tensor for tensor in described)

    infinite = {"has_pos_inf": True, "non_finite": 3, "min": 1.0, "max": 2.5, "mean": 2.0}
    given = {"is_output": False, "slot": "self", "min": 0.0, "max": 12.0, "mean": 4.75, "zeros": 1}
    call(1, "aten::exp", 1, 1, given, infinite)
    call(2, MARKUP, 1, 2, infinite)
    call(3, FORMULA, 1, 2, {"has_nan": True, "non_finite": 8})
    call(4, "aten::reciprocal", 4, 3, given, infinite)
    build_run(
        folder,
        overflow_calls=calls,
        overflow_tensors=tensors,
        overflow_harms=[
            {
                "origin": 1,
                "time_ns": START + 1,
                "reached": "parameter",
                "target": "head",
                "stack": 3,
            },
            {"origin": 4, "time_ns": START + 4, "reached": "host", "stack": 3},
        ],
        **frames(attend="w = scores.exp()", mix="y = w / w.sum()", update="step(1 / x)"),
    )
    return folder
