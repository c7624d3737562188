"""One module for each verb, with `build_parser()` and a `main(arguments)` that returns the exit code.

Modules that start with an underscore serve the verbs.
"""
