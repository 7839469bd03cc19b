"""What every operation is built on. It knows none of them."""

from jax_xsmm._core import autodiff, batching, lowering, pruning  # noqa: F401 (each registers its rules)
