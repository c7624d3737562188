"""Text, paths, and the files and calls of Linux. Every process may import these."""
