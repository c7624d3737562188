"""Runs as the job's user, in their Python, on the standard library alone and on torch inside ranks."""
