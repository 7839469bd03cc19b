"""Recurrent cells: the algebra of a loop's body, its match with the cells' equations, and the call that stands in."""
