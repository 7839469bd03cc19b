"""The plain matrix product, which derivative rules are written with."""
