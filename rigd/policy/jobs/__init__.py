"""Which jobs start, where, how, and what follows their end."""
