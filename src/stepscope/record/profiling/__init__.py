"""Times chosen steps, for `--profile` and `stepscope.profiler`."""
