"""Follows how far an unedited script has come: its step, its total and its loss."""
