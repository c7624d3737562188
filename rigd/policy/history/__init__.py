"""Pure functions on the stored readings."""
