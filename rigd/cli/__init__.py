"""rigctl, the command line. It runs as the user, and reaches the daemon through the client."""
