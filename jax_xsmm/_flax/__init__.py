"""Flax's layers on the operations: what linen and nnx share, and a package for each."""
