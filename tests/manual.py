"""Finds the examples in the manual."""

import re

import pytest
from support import ROOT

PAGES = [
    *sorted(ROOT.glob("README*.md")),
    ROOT / "compat/README.md",
    *sorted(ROOT.glob("docs/*.md")),
]


def blocks(language, pages=PAGES):
    """As pytest parameters, named for their pages."""
    fence = re.compile(rf"^```{language}\n(.*?)^```$", re.MULTILINE | re.DOTALL)
    return [
        pytest.param(text, id=page.stem)
        for page in pages
        for text in fence.findall(page.read_text(encoding="utf-8"))
    ]
