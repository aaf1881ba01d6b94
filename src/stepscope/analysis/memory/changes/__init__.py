"""What changed in memory between two runs, steps or ranks."""
