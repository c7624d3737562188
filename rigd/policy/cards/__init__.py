"""Cards' states, and the cards that a request means."""
