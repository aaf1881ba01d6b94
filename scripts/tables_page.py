"""Prints docs/tables.md from the schema. A test keeps the two equal."""

from stepscope.store.schema import TABLES

print("# Tables\n\nGenerated from the schema: `python scripts/tables_page.py > docs/tables.md`.")
for name, table in TABLES.items():
    print(f"\n## {name}\n\n{table.about}\n\n| Column | Type | Meaning |\n|---|---|---|")
    for column, (kind, meaning) in table.columns.items():
        print(f"| `{column}` | {kind.lower()} | {meaning} |")
