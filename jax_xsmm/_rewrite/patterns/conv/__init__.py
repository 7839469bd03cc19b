"""Convolutions in any order of axes, with what comes before and after them."""
