"""Short-lived programs that put a load on cards. They need torch, and none of the daemon's packages."""
