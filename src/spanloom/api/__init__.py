"""The public functions, and what only they use."""
