"""Shardings are part of an array's type on an Explicit mesh and in `shard_map`. Results have those of plain JAX."""

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.sharding import AxisType
from support import assert_close, normal, run_native

import jax_xsmm as jx

TOLERANCE = 2e-5
X, KERNEL = jax.device_get((normal(0, 4, 4, 6), normal(1, 6, 6, scale=0.3)))

# Each treats the rows of a matrix apart.
LAYERS = {
    "dense": lambda ops, x, kernel: ops.dense(x, kernel, activation="tanh"),
    "batch_norm": lambda ops, x, kernel: ops.batch_norm(x, statistics=jx.Statistics(kernel[0], 1 + kernel[1] ** 2))[0],
    "rnn": lambda ops, x, kernel: ops.rnn(x[:, None], kernel, kernel)[1],
    "brgemm": lambda ops, x, kernel: ops.brgemm(x[None], kernel[None]),
}


@pytest.fixture(params=LAYERS)
def layers(request):
    """The native layer and the reference."""
    return [lambda x, kernel, ops=ops: LAYERS[request.param](ops, x, kernel) for ops in (jx, jx.reference)]


def on_mesh(kind):
    return jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (kind, kind)))


def gradients(function):
    return jax.grad(lambda x, kernel: jnp.sin(function(x, kernel)).sum(), (0, 1))


def test_gradients_per_example_with_weights_that_are_on_no_mesh(layers):
    native, reference = (jax.vmap(gradients(layer), (0, None)) for layer in layers)
    expected, kernel = reference(X, KERNEL), jnp.asarray(KERNEL)
    with on_mesh(AxisType.Explicit):
        actual = run_native(native, jax.device_put(X, P("a")), kernel)
    assert_close(actual, expected, TOLERANCE)


def test_shard_map_that_leaves_an_explicit_axis(layers):
    expected = gradients(layers[1])(X[0], KERNEL)
    with on_mesh(AxisType.Explicit):
        native = jax.shard_map(layers[0], in_specs=(P("a"), P()), out_specs=P("a"), axis_names={"a"})
        actual = run_native(gradients(native), *jax.device_put((X[0], KERNEL), (P(("a", "b")), P())))
    assert_close(actual, expected, TOLERANCE)


def test_vmap_over_a_mesh_axis_around_shard_map(layers):
    expected = gradients(jax.vmap(layers[1], (0, None)))(X, KERNEL)
    with on_mesh(AxisType.Auto):
        native = jax.shard_map(layers[0], in_specs=(P("b"), P()), out_specs=P("b"))
        actual = run_native(gradients(jax.vmap(native, (0, None), spmd_axis_name="a")), X, KERNEL)
    assert_close(actual, expected, TOLERANCE)


@pytest.mark.parametrize("name", ["dense", "brgemm"])
def test_a_product_is_sharded_as_its_rows_and_columns(name):
    expected = LAYERS[name](jx.reference, X[0], KERNEL)
    with on_mesh(AxisType.Explicit):
        operands = jax.device_put((X[0], KERNEL), (P("a"), P(None, "b")))
        actual = run_native(lambda *operands: LAYERS[name](jx, *operands), *operands)
        assert jax.typeof(actual) == jax.typeof(operands[0] @ operands[1])
    assert_close(actual, expected, TOLERANCE)


@pytest.mark.parametrize(("state", "rows"), [(P("a", "b"), "a"), (P("a"), None), (P(), "a")])
def test_a_state_keeps_its_sharding_as_a_carry(state, rows):
    def stream(h, chunks):
        return jax.lax.scan(lambda h, x: (jx.rnn(x[:, None], KERNEL, KERNEL, initial_state=h)[1], None), h, chunks)[0]

    _, expected = jx.reference.rnn(X, KERNEL, KERNEL, initial_state=X[0], time_major=True)
    with on_mesh(AxisType.Explicit):
        actual = run_native(stream, *jax.device_put((X[0], X), (state, P(None, rows))))
    assert_close(actual, expected, TOLERANCE)


def test_an_eager_call_needs_no_mesh_to_be_set(layers):
    rows = jax.NamedSharding(jax.make_mesh((4,), ("a",), (AxisType.Explicit,)), P("a"))
    assert_close(layers[0](jax.device_put(X[0], rows), KERNEL), layers[1](X[0], KERNEL), TOLERANCE)


def test_merged_statistics_keep_the_sharding_of_their_channels():
    with on_mesh(AxisType.Explicit):
        part = jax.device_put(jx.Statistics(*KERNEL[:3] ** 2), P("b"))
        assert list(map(jax.typeof, jx.merge_statistics([part, part]))) == list(map(jax.typeof, part))
