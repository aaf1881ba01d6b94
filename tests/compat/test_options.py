import json
import random
import sys

import pytest

from msmemscope import command
from msmemscope.arguments import parse
from msmemscope.checksum import checksum
from msmemscope.settings import Settings, Watch
from msmemscope.tree import Tree


def test_options_may_follow_the_program_and_be_abbreviated():
    given = parse(["--ev", "alloc\N{FULLWIDTH COMMA}free,", "python", "t.py", "--out=x", "-q"])
    settings = Settings.parse(given.texts)
    assert given.program == ["python", "t.py"]
    assert (settings.events, settings.output) == ({"alloc", "free"}, "x")
    assert settings.log_level == "error"


def test_the_programs_own_options_follow_two_dashes():
    given = parse(["--level=1", "--", "python", "t.py", "--out=x", "--level", "9"])
    assert given.program == ["python", "t.py", "--out=x", "--level", "9"]
    assert Settings.parse(given.texts).levels == {"kernel"}


def test_old_names_work_and_say_so(capsys):
    assert parse(["--data-format=db", "--output", "o"]).texts == {"format": "db", "output": "o"}
    assert capsys.readouterr().err.count("deprecated") == 2


@pytest.mark.parametrize(
    ("text", "watch"),
    [
        ("start:op0,end:op1,full-content", Watch("op0", "op1", None, True)),
        ("aten::relu:1,aten::mm", Watch("aten::relu", "aten::mm", 1, False)),
        ("start:a:out2,b", Watch("a", "b", 2, False)),
        (",b,full-content", Watch(None, "b", None, True)),
    ],
)
def test_watch_spellings(text, watch):
    assert Settings.parse({"watch": text}).watch == watch


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--events=alloc,fre python", "--events: 'fre'"),
        ("--events=hal python", "vendor's driver"),
        ("--analysis=oom:0 python", "from 1 to 1000"),
        ("--analysis=host-leaks python", "C heap"),
        ("--sample-rate=2 python", "C heap"),
        ("-p 12", "attaching"),
        ("--steps=0 python", "--steps: '0'"),
        ("--device=cpu:1 python", "--device"),
        ("--watch=relu python", "--watch"),
        ("python t.py --epochs 1", "-- PROGRAM"),
        ("--compare", "--input-path=A,B"),
        ("--compare -i a,b", "there is no a"),
        ("--compare -i .,.", "holds no dump"),
        ("", "no program"),
    ],
)
def test_a_mistake_gets_one_message(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = [sys.executable if word == "python" else word for word in words.split()]
    monkeypatch.setattr(sys, "argv", ["msmemscope", *words])
    assert command.main() == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not any(tmp_path.iterdir())


def test_config_file_has_upstreams_masks(tmp_path):
    texts = {"events": "free", "analysis": "decompose,oom:3", "device": "npu:1,npu:3"}
    tree = Tree.create(Settings.parse({**texts, "output": str(tmp_path)}))
    config = json.loads((tree.root / "config.json").read_text())
    expected = {"dumpEventType": 2, "eventType": 11, "analysisType": 10, "npuSlots": 10}
    assert {key: config[key] for key in expected} == expected
    assert Tree.open(tree.root).settings == tree.settings


def test_checksum_gives_upstreams_values():
    assert checksum(b"123456789") == "b86883e6fa710a9f"
    assert checksum(bytes(16)) == "f1a9d99093e793c0"


@pytest.mark.parametrize("size", [0, 1, 17, 33, 1000, 65536 + 19])
def test_checksum_equals_the_bitwise_definition(size):
    content = random.Random(size).randbytes(size)
    register = ones = 2**64 - 1
    for byte in content:
        register ^= byte
        for _ in range(8):
            register = (register >> 1) ^ (0x42F0E1EBA9EA3693 * (register & 1))
    assert checksum(content) == f"{register ^ ones:016x}"
