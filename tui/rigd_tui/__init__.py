"""The dashboard. It uses only the public API."""
