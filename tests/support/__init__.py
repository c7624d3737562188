"""What the tests share. The benchmarks import it too."""
