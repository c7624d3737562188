"""Frozen records and the configuration."""
