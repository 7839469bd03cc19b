"""Threefry's bits, unchanged."""

from collections.abc import Sequence

import jax
from jax.extend.random import threefry_prng_impl

from jax_xsmm._core.machine import always_native
from jax_xsmm._core.sharding import on_auto_axes
from jax_xsmm._ops.random_bits.native import random_words
from jax_xsmm._rewrite.program.graph import Node, size_of
from jax_xsmm._rewrite.program.offers import Declined, Replacement, Site

_FEWEST = 1024  # Words. Fewer save too little to pay for a foreign call.


def find_bits(node: Node, site: Site) -> Replacement:
    """`jax.random.bernoulli(key, 0.9, x.shape)`"""
    (keys,), (bits,), shape, width = node.inputs, node.outputs, node.params["shape"], node.params["bit_width"]
    if str(keys.dtype) != f"key<{threefry_prng_impl.tag}>" or width > 32:
        raise Declined("the kernels draw only Threefry's bits, 32 at a time")
    if not 0 < size_of(shape) < 2**32 - 1 or not always_native.value and size_of(bits.shape) < _FEWEST:
        raise Declined("it draws too few or too many")
    # The older layout cuts each word into several narrow values, and pads an odd number of words.
    with node.equation.ctx.manager:
        halves = not jax.threefry_partitionable.value
    if halves and size_of(shape) * width % 64:
        raise Declined("it draws an odd number of words")

    def function(keys: jax.Array) -> list[jax.Array]:
        if not halves:
            return [random_words(keys, shape, halves).astype(bits.dtype)]
        words = random_words(keys, (int(size_of(shape)) * width // 32,), halves)
        return [jax.lax.bitcast_convert_type(words, bits.dtype).reshape(bits.shape)]

    def on_keys(keys: jax.Array) -> Sequence[jax.Array]:
        return on_auto_axes(function, jax.random.key_data(keys), [bits.aval.sharding.spec])

    return Replacement(node.inputs, node.outputs, on_keys)
