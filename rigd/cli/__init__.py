"""rigctl: one module for each verb, each with a `main(arguments)` that returns the exit code."""
