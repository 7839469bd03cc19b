"""Outputs that nobody reads."""
