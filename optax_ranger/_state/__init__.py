"""Questions about a state, and operations on it."""
