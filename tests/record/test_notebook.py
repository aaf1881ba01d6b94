"""Cells run by a stand-in for IPython's shell, which caches and names them as the real one does."""

import textwrap

import pytest
from support import KiB, record_forked

from stepscope.store.cells import as_written
from stepscope.store.stacks import Frame

SHELL = """
import linecache, sys, types
Out, numbers = {}, {}
def name_of(file):
    return ("Cell", f"In[{numbers[file]}]") if file in numbers else None
compiler = types.SimpleNamespace(format_code_name=name_of)
shell = types.SimpleNamespace(user_ns=globals(), compile=compiler)
sys.modules["IPython"] = types.SimpleNamespace(get_ipython=lambda: shell)
def cell(number, text, mode="exec"):
    file = f"/nowhere/ipykernel_1/{abs(hash(text))}.py"
    numbers[file] = number
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    if (value := eval(compile(text, file, mode), globals())) is not None:
        Out[number] = value
"""


def record_cells(tmp_path, cells):
    return record_forked(tmp_path, SHELL + textwrap.dedent(cells))


@pytest.mark.job
def test_killed_kernel_has_its_cells_by_name(tmp_path):
    job = record_cells(
        tmp_path,
        """
        cell(4, "kept = []\\nfor _ in range(12):\\n    kept.append(torch.ones(128, 128))")
        import os; os._exit(0)
        """,
    )

    (leak,) = job.findings("leak")
    assert leak["details"]["made"] == "In[4]:3   kept.append(torch.ones(128, 128))"


@pytest.mark.job
def test_results_of_a_cell_that_is_run_again_and_again(tmp_path):
    job = record_cells(tmp_path, 'for n in range(1, 13): cell(n, "torch.ones(128, 128)", "eval")')

    (leak,) = job.findings("leak")
    assert (leak["file"], leak["holder"], leak["bytes"]) == ("In[12]", "Out[*]", 64 * KiB)
    assert "%reset -f out" in leak["details"]["fix"]


@pytest.mark.job
def test_result_that_outlives_its_variable_gets_a_note(tmp_path):
    job = record_cells(
        tmp_path,
        """
        cell(1, "gone, stays = torch.empty(4 << 20), torch.empty(8 << 20)")
        cell(2, "gone[:3]", "eval")
        cell(3, "stays", "eval")
        cell(4, "del gone")
        cell(5, "repr(torch.rand(2048, 2048))")
        """,
    )

    assert any(
        "16.0 MiB of tensors as cells' results, in Out[2]." in n for n in job.report["notes"]
    )
    assert job.report["processes"][0]["steps"] == 0  # showing a tensor is no loop


@pytest.mark.parametrize(
    ("call", "timed_line", "expected"),
    [
        (r"get_ipython().run_cell_magic('time', '', 'a = 1\nb = f(a)\n')", 2, (3, "b = f(a)")),
        (r"get_ipython().run_cell_magic('time', '', '\n\nb = f()\n')", 1, (4, "b = f()")),
        (r"get_ipython().run_cell_magic('prun', '-q', 'f()\n')", None, (1, "%%prun -q")),
        ("b = get_ipython().run_line_magic('time', 'f()')", 1, (1, "b = %time f()")),
        ("get_ipython().run_line_magic(*x)", None, (1, "get_ipython().run_line_magic(*x)")),
    ],
)
def test_magics_are_shown_as_typed(call, timed_line, expected):
    timed = [Frame("<timed exec>", timed_line, "<module>")] if timed_line else []

    *_, frame = as_written([*timed, Frame("9.py", 1, "<module>", call)], {"9.py": "In[7]"})

    assert (frame.file, frame.line, frame.code) == ("In[7]", *expected)
