"""Complex numbers as pairs of reals, which the kernels take."""
