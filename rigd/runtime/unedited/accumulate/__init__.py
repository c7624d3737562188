"""--accum and --fix-sync on a plain loop, where rigd itself holds gradients back and drops syncs."""
