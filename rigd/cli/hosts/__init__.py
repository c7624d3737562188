"""Other rigs, through the user's own ssh: `-H` and `--hosts`."""
