"""Attention, found from its second product by walking back to its first."""
