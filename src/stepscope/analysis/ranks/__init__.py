"""How a job's ranks differ: each is summarised alone, and only the summaries are compared."""
