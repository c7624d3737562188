"""Reads the options of a job, submits it, and stays with it."""
