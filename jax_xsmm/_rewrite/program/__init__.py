"""A traced program, and running it."""
