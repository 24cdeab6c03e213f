"""`fit` and what it returns: the core in the user's own units."""
