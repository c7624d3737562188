"""Sets rigd up as a system service."""
