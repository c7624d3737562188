"""What syncing gradients costs. The daemon, rigctl and the ranks all reason with it."""
