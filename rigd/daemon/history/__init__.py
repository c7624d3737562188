"""The stored history of the readings."""
