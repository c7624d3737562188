"""Runs inside `rigctl exec`, which launches a job in another scheduler's allocation without a daemon."""
