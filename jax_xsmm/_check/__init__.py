"""`python -m jax_xsmm --check`: whether the kernels are right on this CPU, and how fast."""
