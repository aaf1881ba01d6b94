"""Writes other tools' files."""
