"""What memory is for, and what went wrong with it."""
