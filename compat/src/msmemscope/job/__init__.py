"""Runs inside the job. Like stepscope's recorder, it loads nothing heavy."""
