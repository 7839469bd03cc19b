"""Recurrent cells: the algebra of a loop's body, the equations to match, and the call that stands in."""
