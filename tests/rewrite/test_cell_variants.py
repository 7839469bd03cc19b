"""Peepholes, projections, attention and skipped steps, as loops spell them, and near misses of each."""

import jax
import jax.numpy as jnp
import pytest
from jax.nn import sigmoid
from rewrite.checks import assert_same, noise
from rewrite.test_libraries import keras  # noqa: F401

T, N, H = 4, 3, 3
TAKEN = noise(9, T, N) > -0.3
slow = pytest.mark.slow


def cells(names):
    return [name for name in names if name not in ("dense", "packed_product")]


def lstm(size=H, peeps="", projects=False, miss=None, skip=None, reverse=False, members=False):
    def function(weights, x, state):
        kernel, recurrent_kernel, peepholes, projection = weights

        def step(state, inputs):
            (c, h), (x, taken) = state, inputs
            i, f, g, o = jnp.split(x @ kernel + h @ recurrent_kernel, 4, -1)
            gains = peepholes * x[:, :1, None].swapaxes(0, 1) if miss == "changing peepholes" else peepholes
            i, f = (
                gate + gains[..., index, :] * c if name in peeps else gate
                for index, (name, gate) in enumerate(zip("if", (i, f)))
            )
            new_c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g + peepholes[0] * c if miss == "peephole of g" else g)
            o = o + peepholes[2] * (c if miss == "o sees the old c" else new_c) if "o" in peeps else o
            hidden = sigmoid(o) * jnp.tanh(new_c)
            new_h = hidden @ projection + (0.1 if miss == "biased projection" else 0) if projects else hidden
            shown = hidden if miss == "unprojected output" else new_h
            if skip is None:
                return (new_c, new_h), shown
            keep = taken[:, None]
            carried = new_c if miss == "c is not kept" else jnp.where(keep, new_c, c), jnp.where(keep, new_h, h)
            if skip == "times":
                return carried, shown * keep
            if skip in ("zeros", "inverted"):
                return carried, jnp.where(keep, shown, 0) if skip == "zeros" else jnp.where(keep, 0, shown)
            return carried, carried if skip == "carried" else shown

        return jax.lax.scan(step, state, (x, TAKEN), reverse=reverse)

    shapes = (2, 4 * H), (size, 4 * H), (3, H), (H, size)
    weights = [noise(seed, *[2] * members, *shape, scale=0.7) for seed, shape in enumerate(shapes)]
    return (
        jax.vmap(function, (0, None, None)) if members else function,
        weights,
        noise(5, T, N, 2),
        (noise(6, N, H), noise(7, N, size)),
    )


@pytest.mark.parametrize(
    "options, expected",
    [
        ({"peeps": "ifo", "projects": True, "size": 2, "skip": "carried", "reverse": True}, ["lstm_peepholes"]),
        pytest.param({"peeps": "ifo"}, ["lstm_peepholes"], marks=slow),
        pytest.param({"peeps": "f", "members": True, "projects": True}, ["lstm_peepholes"], marks=slow),
        ({"projects": True, "size": 5, "skip": "times"}, ["lstm"]),
        pytest.param({"skip": "zeros"}, ["lstm"], marks=slow),
        ({"skip": "raw"}, []),
        ({"skip": "inverted"}, []),
        ({"peeps": "o", "miss": "o sees the old c"}, []),
        pytest.param({"skip": "zeros", "miss": "c is not kept"}, [], marks=slow),
        pytest.param({"peeps": "i", "miss": "changing peepholes"}, [], marks=slow),
        pytest.param({"miss": "peephole of g"}, [], marks=slow),
        pytest.param({"projects": True, "miss": "biased projection"}, [], marks=slow),
        pytest.param({"projects": True, "miss": "unprojected output"}, [], marks=slow),
    ],
    ids=str,
)
def test_lstm(options, expected):
    assert cells(assert_same(*lstm(**options))) == expected


MIXES = {
    "keeps less": (lambda h, n, z, a: (1 - (1 - a) * z) * n + (1 - a) * z * h, True),
    "scaled": (lambda h, n, z, a: n + a * z * (h - n), True),
    "opens less": (lambda h, n, z, a: (1 - a * z) * h + a * z * n, False),
    "one side only": (lambda h, n, z, a: (1 - z) * n + (1 - a) * z * h, False),
}


@pytest.mark.parametrize(
    "mix, reset_after, per_unit",
    [
        ("keeps less", False, False),
        ("opens less", True, False),
        pytest.param("scaled", True, False, marks=slow),
        pytest.param("one side only", True, False, marks=slow),
        pytest.param("keeps less", True, True, marks=slow),
    ],
)
def test_attention(mix, reset_after, per_unit):
    def function(kernel, recurrent_kernel, x, attention):
        def step(h, inputs):
            a, u = jnp.split(inputs[0] @ kernel, 3, -1), jnp.split(recurrent_kernel, 3, -1)
            r, z = sigmoid(a[0] + h @ u[0]), sigmoid(a[1] + h @ u[1])
            n = jnp.tanh(a[2] + (r * (h @ u[2]) if reset_after else (r * h) @ u[2]))
            return (MIXES[mix][0](h, n, z, inputs[1]),) * 2

        return jax.lax.scan(step, jnp.ones((N, H)), (x, attention))

    arguments = noise(0, 2, 3 * H), noise(1, H, 3 * H), noise(2, T, N, 2), noise(3, T, N, H if per_unit else 1)
    name = "gru_attention" if reset_after else "gru_reset_before_attention"
    assert cells(assert_same(function, *arguments)) == [name] * (MIXES[mix][1] and not per_unit)


@pytest.mark.parametrize(
    "make, expected",
    [
        (lambda layers: layers.LSTM(4, return_sequences=True, return_state=True), ["lstm"]),
        pytest.param(lambda layers: layers.GRU(4, go_backwards=True), ["gru"], marks=slow),
        pytest.param(
            lambda layers: layers.Bidirectional(layers.SimpleRNN(4, return_sequences=True)), ["rnn"] * 2, marks=slow
        ),
    ],
    ids=["lstm", "gru", "both_ways"],
)
def test_a_masked_keras_layer(keras, make, expected):  # noqa: F811
    layer, x = make(keras.layers), noise(0, N, T, 2)
    with keras.StatelessScope(initialize_variables=False):
        layer.build(x.shape)
    weights = [noise(seed, *one.shape, scale=0.5) for seed, one in enumerate(layer.trainable_variables)]
    others = [jnp.ones(one.shape, one.dtype) for one in layer.non_trainable_variables]

    def function(weights, x):
        return layer.stateless_call(weights, others, x, mask=jnp.asarray(TAKEN.T))[0]

    assert cells(assert_same(function, weights, x)) == expected
