"""Gives probes their cards, and takes in what they measure."""
