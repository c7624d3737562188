"""Power policy. Nothing here does I/O or reads a clock, so tests run it on a time of their own."""
