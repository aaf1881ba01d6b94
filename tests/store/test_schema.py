from support import ROOT, python


def test_page_of_tables_is_current():
    assert python(ROOT / "scripts/tables_page.py").stdout == (ROOT / "docs/tables.md").read_text()
