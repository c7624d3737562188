"""Watches an unedited script from inside its process, and changes none of its arithmetic."""
