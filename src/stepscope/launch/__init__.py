"""Starts and supervises the job."""
