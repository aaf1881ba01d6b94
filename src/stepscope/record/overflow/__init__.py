"""Follows NaN and infinities from the operator that made them to where they do harm."""
