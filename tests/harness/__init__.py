"""Stand-ins for the vendors' runtimes, so that their real allocators run with no device."""
