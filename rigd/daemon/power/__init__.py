"""Holds the caps, and meters energy."""
