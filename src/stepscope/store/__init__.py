"""The tables of a run: their schema, how they are written and how they are opened."""
