"""Runs outside the job, and may load DuckDB."""
