"""Attention in many spellings, and things that are nearly attention."""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from rewrite.checks import Program, noise

LOWEST = float(np.finfo(np.float32).min)
ORDERS = "btnh", "bnth", "tbnh", "nbht"


def _positions(t, s):
    return jnp.arange(t)[:, None], jnp.arange(s)


# Each gives booleans that broadcast to [B, N, T, S]. Query 0 of some is left with no key.
MASKS = {
    "tril": lambda t, s, _: jnp.tril(jnp.ones((t, s), bool)),
    "tril of floats": lambda t, s, _: jnp.tril(jnp.ones((1, 1, t + 3, s + 2)))[:, :, :t, :s] != 0,
    "triu": lambda t, s, _: ~jnp.triu(jnp.ones((t, s), bool), 2),
    "tri": lambda t, s, _: jnp.tri(t, s, -1) > 0.5,
    "constant": lambda t, s, _: np.tri(t, s, 1, bool),
    "window": lambda t, s, _: jnp.abs(jnp.subtract(*_positions(t, s))) < 3,
    "sliding": lambda t, s, _: (0 <= (gap := jnp.subtract(*_positions(t, s)))) & (gap <= 4),
    "prefix": lambda t, s, _: jnp.greater_equal(*_positions(t, s)) | (jnp.arange(s) < 2),
    "strided": lambda t, s, _: jnp.subtract(*_positions(t, s)) % 3 == 0,
    "blocks": lambda t, s, _: jnp.arange(t)[:, None] // 2 >= jnp.arange(s) // 2,
    "reversed": lambda t, s, _: jnp.arange(t)[:, None] + jnp.arange(s) < s,
    "lengths": lambda t, s, lengths: jnp.arange(s) < lengths[:, None, None, None],
    "offset": lambda t, s, lengths: lengths[0] + jnp.arange(t)[:, None] >= jnp.arange(s),
    "left padding": lambda t, s, lengths: ~(jnp.arange(s) + 1 <= lengths[:, None, None, None]),
    "queries": lambda t, s, lengths: (jnp.arange(t) < lengths[:, None])[:, None, :, None],
    "wrapping": lambda t, s, _: jnp.subtract(*(one.astype(np.uint8) for one in _positions(t, s))) < 4,
    "array": lambda t, s, lengths: noise(9, 2, 1, t, s) < lengths[0],
}
MASKINGS = {
    "where": lambda scores, mask, fill: jnp.where(mask, scores, fill),
    "where not": lambda scores, mask, fill: jnp.where(mask.astype(np.float32) == 0, fill, scores),
    "added": lambda scores, mask, fill: scores + jnp.where(mask, 0, fill).astype(scores.dtype),
    "blended": lambda scores, mask, fill: scores * (own := mask.astype(scores.dtype)) + fill * (1 - own),
    "times": lambda scores, mask, fill: scores - (1 - mask.astype(scores.dtype)) * -fill,
}


def _by_hand(scores, axis):
    # XLA may round the scores anew to find the maximum's place, and then gives it an infinite gradient.
    powers = jnp.exp(scores - lax.stop_gradient(scores.max(axis, keepdims=True)))
    return powers / powers.sum(axis, keepdims=True)


def _with_rule(flag):
    def softmax(scores, axis, **options):
        with jax.softmax_custom_jvp(flag):
            return jax.nn.softmax(scores, axis, **options)

    return softmax


SOFTMAXES = {
    "with a rule": _with_rule(True),
    "without": _with_rule(False),
    "by hand": _by_hand,
    "logsumexp": lambda scores, axis: jnp.exp(scores - jax.nn.logsumexp(scores, axis, keepdims=True)),
    "log_softmax": lambda scores, axis: jnp.exp(jax.nn.log_softmax(scores, axis)),
    "in float32": lambda scores, axis: jax.nn.softmax(scores.astype(np.float32), axis).astype(scores.dtype),
}
DROPOUTS = {
    "where": lambda weights, keep: jnp.where(keep, weights / 0.75, 0),
    "times": lambda weights, keep: weights * (keep.astype(weights.dtype) / 0.75),
    "later": lambda weights, keep: (
        2 * lax.select(jnp.broadcast_to(~keep, weights.shape), 0 * jnp.ones_like(weights), weights)
    ),
}


@jax.custom_jvp
def _straight_through(scores):
    return _by_hand(scores, -1)


_straight_through.defjvp(lambda primals, tangents: (_straight_through(*primals), tangents[0]))


def _with_another_axis_in_its_rule(scores):
    @jax.custom_jvp
    def softmax(x):
        powers = jnp.exp(x - jnp.max(x, -1, initial=-np.inf, keepdims=True))
        return powers / jnp.sum(powers, -1, keepdims=True)

    @softmax.defjvp
    def rule(primals, tangents):
        y = softmax(*primals)
        return y, y * (tangents[0] - (y * tangents[0]).sum(-2, keepdims=True))

    return softmax(scores)


# Each takes the place of the softmax.
MISSES = {
    "over the queries": lambda scores: _with_rule(True)(scores, -2),
    "by hand over the heads": lambda scores: _by_hand(scores, 1),
    "over two axes": lambda scores: _with_rule(False)(scores, (-2, -1)),
    "an epsilon": lambda scores: (powers := jnp.exp(scores)) / (powers.sum(-1, keepdims=True) + 0.1),
    "another sum": lambda scores: jnp.exp(scores) / jnp.exp(2 * scores).sum(-1, keepdims=True),
    "a sum without gradient": lambda scores: (
        jnp.exp(scores) / lax.stop_gradient(jnp.exp(scores).sum(-1, keepdims=True))
    ),
    "a sum of some": lambda scores: (
        jnp.exp(scores) / jnp.exp(scores).sum(-1, keepdims=True, where=np.arange(scores.shape[-1]) > 0)
    ),
    "a shift for each key": lambda scores: _by_hand(scores - lax.stop_gradient(jnp.sin(scores)), -1),
    "another logsumexp": lambda scores: jnp.exp(scores - jax.nn.logsumexp(scores, -2, keepdims=True)),
    "capped": lambda scores: jax.nn.softmax(5 * jnp.tanh(scores / 5)),
    "scores without gradient": lambda scores: jax.nn.softmax(lax.stop_gradient(scores)),
    "weights without gradient": lambda scores: lax.stop_gradient(jax.nn.softmax(scores)),
    "its own rule": _straight_through,
    "another axis in its rule": _with_another_axis_in_its_rule,
    "scaled by key": lambda scores: jax.nn.softmax(scores * np.linspace(1, 2, scores.shape[-1], dtype="f")),
    "weighted by key": lambda scores: jax.nn.softmax(scores) * np.linspace(1, 2, scores.shape[-1], dtype="f"),
    "squared": lambda scores: (weights := jax.nn.softmax(scores)) * weights,
    "twice": lambda scores: jax.nn.softmax(scores + scores),
    "shifted weights": lambda scores: jnp.where(np.arange(scores.shape[-1]) > 0, jax.nn.softmax(scores), 0.5),
    "rounded": lambda scores: jax.nn.softmax(jnp.round(scores).astype(jnp.bfloat16).astype(np.float32)),
    "two fills": lambda scores: jax.nn.softmax(
        jnp.where(np.arange(scores.shape[-1]) > 0, jnp.where(np.arange(scores.shape[-1]) > 2, scores, -1), -2)
    ),
}


def program(seed, miss=None, flavour=lambda array: array):
    rng = random.Random(f"{seed} {miss}")
    t, s, key_heads, group, depth = (rng.choice(own) for own in ((1, 6, 6, 19), (6, 19), (1, 2, 3), (1, 1, 2), (1, 4)))
    dtype = jnp.bfloat16 if not miss and rng.random() < 0.15 else np.float32
    if miss:
        t, key_heads = 6, 2
    heads = key_heads * group
    masks = rng.sample(sorted(MASKS), 0 if miss else rng.choice([0, 1, 1, 2]))
    choices = {
        "orders": [rng.choice(ORDERS) for _ in range(3)],
        "keys first": rng.random() < 0.3,
        "scale": rng.choice(["query", "scores", "last", "array" if dtype == np.float32 else "last"]),
        "bias": None if miss else rng.choice([None, None, (heads, t, s), (2, 1, 1, s), (t, s)]),
        "bias last": rng.random() < 0.3,
        "masks": masks,
        "masking": rng.choice([*MASKINGS, "softmax's"]),
        "softmax": rng.choice(sorted(SOFTMAXES)),
        "zeroed": rng.random() < 0.2,
        "dropout": rng.choice([None, None, *DROPOUTS]),
        "mapped": rng.random() < 0.3,
    }
    # A fill that is added to a row with no open key rounds its scores coarsely, and differently in each spelling.
    fills = [-5.0, -40.0] if choices["masking"] in ("added", "times") else [-5.0, -1e9, LOWEST / 2]
    fills = [-5.0] if choices["softmax"] == "logsumexp" else fills  # It loses the sum beside a large maximum.
    choices["fill"] = fill = rng.choice(fills)

    def attention(query, key, value, bias, temperature, lengths, keep):
        (q, k, v), order = (one.replace("t", own) for one, own in zip(choices["orders"], "tss")), choices["orders"]
        key, value = (jnp.repeat(one, group, own.index("n")) for one, own in zip((key, value), order[1:]))
        query = query * 0.5 if choices["scale"] == "query" else query
        scores = (
            jnp.einsum(f"{k},{q}->bnts", key, query)
            if choices["keys first"]
            else jnp.einsum(f"{q},{k}->bnts", query, key)
        )
        scores = {"scores": lambda: scores / jnp.sqrt(depth), "array": lambda: scores * temperature}.get(
            choices["scale"], lambda: scores
        )()
        if choices["bias"] and not choices["bias last"]:
            scores = bias + scores
        mask = jnp.asarray(True)
        for name in masks:
            mask = mask & MASKS[name](t, s, lengths)
        if masks and choices["masking"] in MASKINGS:
            scores = MASKINGS[choices["masking"]](scores, mask, fill)
        if choices["bias"] and choices["bias last"]:
            scores = scores - bias
        scores = scores * 0.5 if choices["scale"] == "last" else scores
        if miss:
            weights = MISSES[miss](scores)
        elif masks and choices["masking"] == "softmax's":
            # Plain JAX has NaN for the gradients of a row with no open key.
            weights = _with_rule(choices["softmax"] == "with a rule")(scores, -1, where=mask | (np.arange(s) == 0))
        else:
            weights = SOFTMAXES[choices["softmax"]](scores, -1)
        weights = jnp.where(mask, weights, 0) if masks and choices["zeroed"] else weights
        weights = DROPOUTS[choices["dropout"]](weights, keep) if choices["dropout"] else weights
        return jnp.einsum(f"bnts,{v}->{q}", weights, value)

    def heads_of(seed, order, length, count):
        return noise(seed, *({"b": 2, "t": length, "n": count, "h": depth}[axis] for axis in order), dtype=dtype)

    args = [
        *map(flavour, map(heads_of, range(3), choices["orders"], (t, s, s), (heads, key_heads, key_heads))),
        noise(3, *choices["bias"] or (), dtype=dtype),
        noise(4, heads, 1, 1, dtype=dtype),
        np.int32([1, 4]),
        noise(5, *rng.choice([(2, heads, t, s), (t, s)])) < 0.7,
    ]
    function, outside = attention, lambda function: function
    if choices["mapped"]:
        axes = rng.choice([(0, 0, 0), (1, None, None)]) + (None,) * 4
        args = [one if axis is None else np.stack([one, -one], axis) for one, axis in zip(args, axes)]
        function, outside = rng.choice([(jax.vmap(attention, axes), outside), (attention, lambda f: jax.vmap(f, axes))])
    sizes, tolerance = (t, s, key_heads, group, depth, dtype), 5e-5 if dtype == np.float32 else 0.1
    return Program((choices, sizes), function, tuple(args), {"attention": int(not miss)}, outside, tolerance)
