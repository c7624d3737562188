"""Times a script and reports on it, without changing what it computes."""
