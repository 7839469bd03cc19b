"""Threefry's bits, unchanged. For a CPU, JAX writes its rounds as a loop over whole arrays; unrolled, they fuse."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry_prng_impl

from jax_xsmm._core.machine import always_native
from jax_xsmm._rewrite.graph import Graph, Node, size_of
from jax_xsmm._rewrite.interpreter import Replacement, Site, pattern

_FEWEST = 1024  # Words. Fewer save too little to pay for compiling the rounds again.
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def _pays(node: Node, site: Site) -> bool:
    return site.rewriter.native and (always_native.value or size_of(node.outputs[0].shape) >= _FEWEST)


@jax.jit
def _threefry(*operands: jax.Array) -> list[jax.Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011)."""
    first, second, low, high = jnp.broadcast_arrays(*operands)
    keys = first, second, first ^ second ^ _PARITY
    low, high = low + first, high + second
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            low += high
            high = (high << np.uint32(bits) | high >> np.uint32(32 - bits)) ^ low
        low, high = low + keys[group % 3], high + keys[(group + 1) % 3] + np.uint32(group)
    return [low, high]


@pattern("threefry2x32")
def find_rounds(node: Node, site: Site) -> Replacement | None:
    return Replacement(node.inputs, node.outputs, _threefry) if _pays(node, site) else None


@pattern("random_bits")
def find_bits(node: Node, site: Site) -> Replacement | None:
    """JAX's own function lays out the counters, which `jax_threefry_partitionable` changes."""
    (keys,), (bits,) = node.inputs, node.outputs
    if not _pays(node, site) or str(keys.dtype) != f"key<{threefry_prng_impl.tag}>" or any(bits.aval.sharding.spec):
        return None

    def function(keys: Any) -> Sequence[jax.Array]:
        def draw(key: jax.Array) -> jax.Array:
            if key.ndim > 1:
                return jax.vmap(draw)(key)
            return threefry_prng_impl.random_bits(key, node.params["bit_width"], node.params["shape"])

        data = jax.random.key_data(keys)
        return site.rewriter.run(Graph.of(jax.make_jaxpr(draw)(data)), [data])

    return Replacement(node.inputs, node.outputs, function)
