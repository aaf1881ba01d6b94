"""The overflow check of msprobe, on top of stepscope."""
