"""Where a NaN or an infinity was made, how it spread, and why."""
