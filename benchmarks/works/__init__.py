"""One module for each kind of work. Its `jobs(sweep)` gives what can be measured, by name."""
