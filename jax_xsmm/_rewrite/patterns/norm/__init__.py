"""Normalisation: its algebra, the search for it, and the calls that stand in for a batch's and for rows'."""
