"""`accelerate` inside and outside JAX's transformations, and on meshes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType
from rewrite.checks import KERNEL, XS, X, assert_alike, assert_same, found, layer, recurrent
from support import on_mesh

import jax_xsmm as jx

P = jax.P


def model(kernel, xs):
    y = layer(kernel, recurrent(kernel, xs))
    return jax.nn.silu((y - y.mean(0)) * jax.lax.rsqrt(y.var(0) + 0.1) * kernel[1])


def loss(kernel, xs):
    return (model(kernel, xs) ** 2).sum()


LAYERS = ["rnn", "dense", "batch_norm"]

CALLS = {
    "jit": lambda f: lambda kernel, xs: jax.jit(lambda xs: f(kernel, xs) + X)(xs),
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda kernel, xs: jax.lax.scan(lambda kernel, _: (f(kernel, xs), None), kernel, length=2)[0],
    "cond": lambda f: lambda kernel, xs: jax.lax.cond(kernel[0, 0] > 0, f, lambda kernel, _: kernel, kernel, xs),
}


@pytest.mark.smoke
def test_it_looks_inside_calls(kernels):
    function = model
    for call in CALLS.values():
        function = call(function)
    assert assert_same(function, KERNEL, XS, tolerance=2e-4) == LAYERS


def test_it_looks_inside_a_while_loop():
    def function(kernel, xs):
        def step(state):
            return state[0] + 1, recurrent(state[1], xs)

        return jax.lax.while_loop(lambda state: state[0] + layer(kernel, state[1])[0, 0] < 2, step, (0, kernel))

    assert sorted(found(jx.accelerate(function), KERNEL, XS)) == ["dense", "rnn"]
    assert_alike(jx.accelerate(function)(KERNEL, XS), jax.jit(function)(KERNEL, XS))


@pytest.mark.parametrize("call", CALLS)
def test_it_stands_inside_calls(call):
    assert found(CALLS[call](jx.accelerate(model)), KERNEL, XS) == LAYERS


def test_a_function_that_closes_over_tracers():
    def gradient(wrap):
        def outer(kernel, scale):
            return wrap(lambda xs: recurrent(kernel * scale, xs) * scale)(XS).sum()

        return jax.jit(jax.vmap(jax.grad(outer, (0, 1)), (None, 0)))(KERNEL, X[0])

    assert_alike(gradient(jx.accelerate), gradient(jax.jit))


def test_second_derivatives():
    def second(function):
        gradient = jax.grad(function)
        return jax.jit(jax.grad(lambda kernel: (gradient(kernel, XS) * X).sum()))(KERNEL)

    assert_alike(second(jx.accelerate(loss)), second(loss), 2e-4)


def test_twice_and_round_the_operations_themselves():
    def function(kernel, xs):
        return jx.dense(recurrent(kernel, xs), kernel, activation="tanh")

    assert assert_same(jx.accelerate(function), KERNEL, XS) == ["rnn", "dense"]


@pytest.mark.smoke
def test_round_a_whole_training_step():
    def step(kernel, xs):
        value, gradient = jax.value_and_grad(lambda kernel: loss(kernel, xs) + jax.checkpoint(loss)(kernel, -xs))(
            kernel
        )
        return value, kernel - 0.1 * gradient

    assert_alike(jx.accelerate(step)(KERNEL, XS), jax.jit(step)(KERNEL, XS), 1e-4)
    assert "optimization_barrier" in jax.jit(jx.accelerate(step)).lower(KERNEL, XS).as_text()


def saved_sizes(function, *args):
    pull = jax.eval_shape(lambda *args: jax.vjp(function, *args)[1], *args)
    return sorted(leaf.size for leaf in jax.tree.leaves(pull))


def test_checkpoint_saves_what_it_did():
    def named(kernel, x):
        return layer(kernel, checkpoint_name(layer(kernel, x), "kept")).sum()

    def in_a_loop(kernel, xs):
        step = jax.checkpoint(lambda h, x: (layer(kernel, layer(kernel, h) + layer(kernel, x)), None))
        return jax.lax.scan(step, xs[0], xs)[0]

    policy = jax.checkpoint_policies.save_only_these_names("kept")
    for function in jax.checkpoint(loss), jax.checkpoint(named, policy=policy), in_a_loop:
        assert saved_sizes(jx.accelerate(function), KERNEL, XS) == saved_sizes(jax.jit(function), KERNEL, XS)


@pytest.mark.smoke
def test_export_with_symbolic_sizes():
    def function(kernel, xs, key):
        return model(kernel, xs), jax.random.bits(key, xs.shape[1:2])

    xs, key = jax.ShapeDtypeStruct(jax.export.symbolic_shape("t, b, 4"), np.float32), jax.random.PRNGKey(0)
    accelerated = jax.jit(jx.accelerate(function))
    exported = jax.export.export(accelerated, disabled_checks=jx.export_checks())(KERNEL, xs, key)
    assert "jax_xsmm_" in exported.mlir_module()
    assert_alike(exported.call(KERNEL, XS, key), jax.jit(function)(KERNEL, XS, key), 1e-4)


@pytest.mark.smoke
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_on_a_mesh(kind):
    with on_mesh(kind):
        kernel, xs = jax.device_put(KERNEL, P()), jax.device_put(XS, P(None, "a"))
        assert assert_same(loss, kernel, xs, tolerance=2e-4) == LAYERS
        assert jax.eval_shape(jx.accelerate(model), kernel, xs) == jax.eval_shape(model, kernel, xs)


def test_sharded_weights_and_random_bits_on_an_explicit_mesh():
    def function(kernel, xs, key):
        def step(h, x):
            return jnp.tanh(jnp.dot(h, kernel, out_sharding=P("a")) + x), h

        bits = jax.random.bits(key, (4, 4), out_sharding=P("a")), jax.random.bits(key, (4,))
        return layer(kernel, xs), jax.lax.scan(step, xs[0], xs), bits

    with on_mesh(AxisType.Explicit):
        args = jax.device_put(KERNEL, P(None, "b")), jax.device_put(XS, P(None, "a")), jax.random.key(0)
        assert jax.eval_shape(jx.accelerate(function), *args) == jax.eval_shape(function, *args)
        assert_alike(jx.accelerate(function)(*args), jax.jit(function)(*args))


def on_shards(function):
    def mapped(kernel, xs):
        return jax.shard_map(function, in_specs=(P(), P(None, "a")), out_specs=P("a"))(kernel, xs)

    return lambda kernel, xs: mapped(kernel, xs).sum()


@pytest.mark.smoke
@pytest.mark.parametrize("is_outside", [False, True])
def test_shard_map(is_outside):
    """Some layers are the same on every shard, and their gradients must be summed once."""

    def function(kernel, xs):
        shared = kernel @ kernel + xs[0, 0] + jnp.tanh(jax.lax.pcast(kernel @ kernel.T, "a", to="varying"))
        states = jax.lax.scan(lambda h, x: (jnp.tanh(h @ kernel), h * x[0]), kernel, xs)[1]
        start = jax.lax.pcast(kernel, "a", to="varying")
        _, varied = jax.lax.scan(lambda h, _: (jnp.tanh(h @ kernel + kernel[0]),) * 2, start, length=2)
        mean = jax.lax.pmean(xs.mean((0, 1)), "a")
        normalised = (kernel - kernel.mean(0)) * jax.lax.rsqrt(kernel.var(0) + 1) * xs[0, 1] + kernel.mean(0)
        return recurrent(kernel, xs).sum(0) * (shared @ kernel) * (states[-1] + varied[-1] + mean + normalised)

    with on_mesh(AxisType.Auto):
        names = (
            assert_same(function, KERNEL, XS, outside=on_shards)
            if is_outside
            else assert_same(on_shards(function), KERNEL, XS)
        )
    assert names.count("rnn") == 3 and "dense" in names
