"""One module for each thing that `accelerate` finds. Importing it registers its pattern."""

from jax_xsmm._rewrite.patterns import calls, convolution, dense, loop, pool, random_bits  # noqa: F401
from jax_xsmm._rewrite.patterns.norm import find  # noqa: F401
