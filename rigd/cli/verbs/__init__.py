"""One module for each verb. Those that start with an underscore serve the verbs."""
