"""The nnx layers."""
