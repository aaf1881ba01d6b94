"""What is exported and imported again is what went in."""

import pytest
from built_run import build_run
from hypothesis import example, given, settings
from hypothesis import strategies as st

from stepscope.importers.opening import open_any
from stepscope.report.export import ascend, chrome, memscope

T0 = 1_790_000_000_123_456_789
LETTERS = "ab名,;\"'\\{}[]<>/ "
# Each is an operator that makes a block and launches a kernel: name, length, size, and whether
# the block is kept.
calls = st.lists(
    st.tuples(
        st.text(LETTERS, max_size=8).map("x{}y".format),
        st.integers(10, 10**10),
        st.integers(1, 1 << 26),
        st.booleans(),
    ),
    min_size=1,
    max_size=20,
)
OPERATORS = "SELECT name, start_ns, end_ns FROM operators ORDER BY start_ns"
TASKS = "SELECT name, stream, start_ns, end_ns FROM device_tasks ORDER BY start_ns"
BLOCKS = "SELECT device, size_bytes, alloc_ns, free_ns FROM blocks ORDER BY alloc_ns OFFSET 1"
STYLES = {
    "chrome": (
        lambda run, folder: chrome.write_trace([run], folder / "trace.json"),
        [OPERATORS, TASKS],
    ),
    "ascend": (ascend.write_profiles, [OPERATORS, TASKS, BLOCKS]),
    "memscope-csv": (lambda *both: memscope.write_tree(*both, "csv"), [OPERATORS, BLOCKS]),
    "memscope-db": (lambda *both: memscope.write_tree(*both, "db"), [OPERATORS, BLOCKS]),
}


def tables_of(made):
    operators, tasks, blocks, start = [], [], [], T0
    for number, (name, length, units, is_kept) in enumerate(made, 1):
        end = start + length
        call = {"op": number, "name": name, "start_ns": start, "end_ns": end}
        operators.append(call | {"kind": "operator", "thread": 1, "depth": 0, "is_primary": True})
        task = {"task": number, "device": "npu:0", "stream": 2, "kind": "compute"}
        tasks.append(call | task | {"is_kernel": True, "start_ns": start + 5, "end_ns": end + 5})
        blocks.append(
            {"block": number, "device": "npu:0", "pool": "framework", "address": number << 36}
            | {"size_bytes": units * 512, "alloc_ns": start + 1, "older": False, "op": number}
            | {"operator": name, "free_ns": None if is_kept else end - 1}
        )
        start = end + 10
    # A dump opens with a row of its own, and would move an event of the same moment by 1 ns.
    first = blocks[0] | {"block": 0, "address": 512, "alloc_ns": T0 - 99, "free_ns": None}
    return {"operators": operators, "device_tasks": tasks, "blocks": [first, *blocks]}


@pytest.mark.parametrize("style", STYLES)
@settings(derandomize=True, deadline=None, max_examples=3)
@given(made=calls)
@example(made=[(f"x{letter}y", 1001, 3, letter < "a") for letter in LETTERS])
def test_export_then_import(tmp_path_factory, style, made):
    export, queries = STYLES[style]
    run = build_run(tmp_path_factory.mktemp("run"), **tables_of(made))
    export(run, folder := tmp_path_factory.mktemp("export"))

    again = open_any(folder)

    assert [again.rows(sql) for sql in queries] == [run.rows(sql) for sql in queries]
