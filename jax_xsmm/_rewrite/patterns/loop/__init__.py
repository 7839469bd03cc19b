"""A `scan`: its cells become recurrent operations, and products that depend on no carry move out of what remains."""
