"""Blocks that take up memory while nothing uses them."""
