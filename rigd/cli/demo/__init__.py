"""Throw-away simulated rigs."""
