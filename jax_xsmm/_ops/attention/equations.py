"""Attention in plain JAX."""

import jax
import jax.numpy as jnp

from jax_xsmm._core.arguments import Arrays, sum_type
from jax_xsmm._core.public import public_function
from jax_xsmm._ops.attention import spec
from jax_xsmm._ops.attention.spec import Scoring, Shutting
from jax_xsmm._ops.product.equations import precision, rounded


def _open_pairs(operands: Arrays) -> jax.Array:
    is_open = operands.get("mask", jnp.ones((1, 1, 1, 1), bool))
    if (bounds := operands.get("bounds")) is None:
        return is_open
    keys = jax.lax.broadcasted_iota(bounds.dtype, (1, 1, 1, operands["key"].shape[1]), 3)
    return is_open & (bounds[..., :1] <= keys) & (keys < bounds[..., 1:])


def _scores(scoring: Scoring, products: jax.Array, is_open: jax.Array, bias: jax.Array | None) -> jax.Array:
    scaled = products * scoring.scale
    scores = jnp.where(is_open, scaled, scaled + scoring.fill if scoring.shutting is Shutting.ADDS else scoring.fill)
    if bias is None:
        return scores
    biased = scores + bias.astype(scores.dtype)
    return jnp.where(is_open, biased, scoring.fill) if scoring.shutting is Shutting.REPLACES_SCORE else biased


def run(scoring: Scoring, operands: Arrays) -> Arrays:
    """`y`, the same `unrounded`, and the `softmax`: each query's largest score, and the sum of exp(score - largest)."""
    query, key, value = (rounded(operands[name], scoring.compute) for name in spec.HEADS)
    (examples, queries, heads, depth), (_, keys, key_heads, width) = query.shape, value.shape
    groups = key_heads, heads // jax.core.max_dim(key_heads, 1)
    query = query.reshape(examples, queries, *groups, depth)
    products = jnp.einsum("etkgh,eskh->ekgts", query, key, precision=precision()).reshape(
        examples, heads, queries, keys
    )
    is_open = _open_pairs(operands)
    # XLA would compute the scores anew for each reader, and might round a large one differently.
    scores = jax.lax.optimization_barrier(_scores(scoring, products, is_open, operands.get("bias")))

    largest = jax.lax.stop_gradient(scores).max(-1, keepdims=True, initial=jnp.finfo(sum_type(scoring.compute)).min)
    powers = jnp.exp(scores - largest)
    sums = powers.sum(-1, keepdims=True)
    weights = powers / (jnp.where(sums == 0, 1, sums) if scoring.drops_shut or "keep" in operands else sums)
    for kept in [is_open] * scoring.drops_shut + ([operands["keep"]] if "keep" in operands else []):
        weights = jnp.where(kept, weights, 0)

    weights = rounded(weights, scoring.compute).reshape(examples, *groups, queries, keys)
    y = jnp.einsum("ekgts,eskv->etkgv", weights, value, precision=precision()) * scoring.gain
    y = y.reshape(examples, queries, heads, width)
    return {"y": y.astype(scoring.out_dtype), "unrounded": y, "softmax": jnp.concatenate([largest, sums], -1)}


def evaluate(scoring: Scoring, operands: Arrays) -> jax.Array:
    return run(scoring, operands)["y"]


dot_product_attention = public_function(spec.Functions(evaluate).dot_product_attention)
