"""Pure functions from a run to tables and findings."""
