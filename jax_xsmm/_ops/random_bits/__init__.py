"""JAX's own random bits, made faster."""
