"""What `accelerate` finds. A node is offered to its primitive's patterns in this order, the largest fusion first."""

from jax_xsmm._rewrite.patterns import calls, pool, precision, random_bits
from jax_xsmm._rewrite.patterns.attention import find as attention
from jax_xsmm._rewrite.patterns.complex.products import find_complex_product
from jax_xsmm._rewrite.patterns.conv import find as convolution
from jax_xsmm._rewrite.patterns.conv.chain import find_chain
from jax_xsmm._rewrite.patterns.dense import find as dense
from jax_xsmm._rewrite.patterns.linear.associative import find_associative_scan
from jax_xsmm._rewrite.patterns.linear.loop import may_be_linear
from jax_xsmm._rewrite.patterns.loop import find as loop
from jax_xsmm._rewrite.patterns.loop.selective import find_selective_loop
from jax_xsmm._rewrite.patterns.norm import find as norm
from jax_xsmm._rewrite.patterns.norm.algebra import ROOTS
from jax_xsmm._rewrite.program.offers import Pattern

_TABLE = [
    Pattern(attention.find_attention, ["dot_general"], is_rare=True),
    Pattern(find_complex_product, ["dot_general"], is_rare=True),
    Pattern(dense.find_dense, ["dot_general"]),
    Pattern(precision.narrow_product, ["dot_general"], needs_cpu=False),
    Pattern(find_chain, ["conv_general_dilated"], is_rare=True),
    Pattern(convolution.find_convolution, ["conv_general_dilated"]),
    Pattern(convolution.find_kernel_gradient, ["conv_general_dilated"]),
    Pattern(precision.narrow_convolution, ["conv_general_dilated"], needs_cpu=False),
    Pattern(pool.find_max_pool, ["reduce_window_max"]),
    Pattern(pool.find_max_pool_gradient, ["select_and_scatter_add"]),
    Pattern(pool.find_avg_pool, ["reduce_window_sum"]),
    Pattern(pool.find_global_pool, ["reduce_sum"], is_rare=True, is_call=True),
    Pattern(norm.find_norm, ROOTS),
    Pattern(random_bits.find_bits, ["random_bits"]),
    Pattern(find_associative_scan, ["pad"], is_rare=True),
    Pattern(find_selective_loop, ["scan"], is_call=True, is_rare=True),
    Pattern(loop.find_loop, ["scan"], is_call=True, may_match=may_be_linear),
    Pattern(loop.find_loop_over_mutable_arrays, ["Scan3"], is_call=True),
    Pattern(loop.find_while_loop, ["while"], is_call=True),
    Pattern(calls.open_call, calls.PRIMITIVES, needs_cpu=False, is_call=True),
    Pattern(calls.open_shard_map, ["shard_map"], needs_cpu=False, is_call=True),
]

PATTERNS = {name: [one for one in _TABLE if name in one.primitives] for row in _TABLE for name in row.primitives}

# A whole program's own derivatives are taken already, so a custom derivative that remains there stands for its value.
PATTERNS_OF_PROGRAMS = PATTERNS | dict.fromkeys(calls.WITH_RULES, [Pattern(calls.open_call, (), is_call=True)])
