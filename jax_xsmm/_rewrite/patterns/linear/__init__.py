"""Linear recurrences, in a `scan` or an `associative_scan`, and Mamba's layer round one."""
