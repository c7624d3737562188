"""The HTTP API: routes, access, limits on requests, and handlers."""
