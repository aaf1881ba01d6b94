"""Reads other tools' files into the same tables as our own runs."""
