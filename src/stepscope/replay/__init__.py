"""Runs the calls that overflowed again, on the device and on the CPU."""
