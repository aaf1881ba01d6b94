"""Which rank the others wait for, from the stacks of a stalled job."""
