"""A small server, its static page, and the one-file HTML report."""
