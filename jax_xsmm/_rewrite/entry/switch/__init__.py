"""`enable`: every program of the process is accelerated, with no edit to it."""
