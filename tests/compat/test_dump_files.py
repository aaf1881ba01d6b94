"""What works on dumps that already exist."""

import pytest
from support import SHARED, needs_shared

import msmemscope
from msmemscope.offline.compare import compare
from msmemscope.settings import Settings

HEADER = "ID,Event,Event Type,Name,Timestamp(ns),Process Id,Thread Id,Device Id,Ptr,Attr\n"
MARK = ("MSTX", "Mark", 0)


def dump(folder, events):
    lines = [
        f'{n},{event},{kind},"go",{n + 1},7,7,0,{address:#x},"{{size:1048576{"".join(more)}}}"\n'
        for n, (event, kind, address, *more) in enumerate(events)
    ]
    path = folder / "memscope_dump_1.csv"
    path.write_text(HEADER + "".join(reversed(lines)))
    return path


@pytest.mark.parametrize(("kind", "layer"), [("HAL", "Hal memory"), ("PTA", "memory pool")])
def test_leaks_between_marks(tmp_path, capsys, kind, layer):
    events = [
        *[("MALLOC", kind, 1), MARK, ("MALLOC", kind, 2), ("MALLOC", kind, 3), MARK],
        *[("FREE", kind, 2), ("FREE", kind, 3, ",shadow:true"), ("MALLOC", kind, 4), MARK],
        ("FREE", kind, 3),
    ]
    path = dump(tmp_path, events)
    msmemscope.analyze("leaks", input_path=path, mstx_info="go", start_index=0)
    _, leak, _ = capsys.readouterr().out.splitlines()
    assert leak.endswith(f"{layer} leak of 1.000000 Mb(s) at 0x3 in Index 3.")
    msmemscope.check_leaks(path, "go", 1)
    assert "has 3 marks" in capsys.readouterr().out


def test_a_file_that_is_no_dump_is_refused_and_kept(tmp_path):
    path = tmp_path / "notes.csv"
    path.write_text("a,b\n1,2\n")
    with pytest.raises(ValueError, match="not a dump"):
        msmemscope.check_inefficient(path)
    with pytest.raises(ValueError, match="cannot read"):
        msmemscope.check_leaks(tmp_path / "absent.csv", "go", 0)
    assert path.read_text() == "a,b\n1,2\n"


def test_analyzers_describe_themselves():
    assert msmemscope.list_analyzers() == ["leaks", "inefficient"]
    parameters = msmemscope.get_analyzer_config("inefficient")["parameters"]
    assert parameters["idle_threshold"]["default"] == 3000
    with pytest.raises(ValueError, match="not an analyzer"):
        msmemscope.analyze("speed")


@needs_shared
@pytest.mark.parametrize(("name", "level"), [("example", "op"), ("smoke", "kernel")])
def test_comparison_equals_upstreams(tmp_path, name, level):
    folder = SHARED / f"data/memscope/{name}-compare"
    expected = folder / f"expected_compare_{level}.csv"
    base, other = sorted({*folder.glob("*.csv")} - {expected})
    compare(base, other, Settings.parse({"level": level, "output": str(tmp_path)}))
    (result,) = tmp_path.glob("msmemscope_*_ascend/compare/memory_compare_*.csv")

    def by_device(path):
        return sorted(path.read_text().splitlines(), key=lambda line: line.split(",")[2])

    assert by_device(result) == by_device(expected)
