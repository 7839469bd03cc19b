"""One-off claims about speed and memory, each a comparison of two measurements."""
