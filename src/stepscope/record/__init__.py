"""Runs inside the job and writes the log."""
