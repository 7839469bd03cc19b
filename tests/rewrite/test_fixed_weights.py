"""In a cell that has no kernel, weights are packed once, and their gradients are one product after the loop."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from rewrite.checks import assert_alike, assert_same, compilations, derivatives, noise
from support import targets

import jax_xsmm as jx
from jax_xsmm._rewrite.patterns.loop import memory

T, B, H = 6, 3, 4
WEIGHTS, XS = noise(0, 2, H, H, scale=0.6), noise(1, T, B, H)


def looped(step, **options):
    """`step(weights, xs, h, x)` gives the next state."""
    return lambda w, xs: lax.scan(lambda h, x: (step(w, xs, h, x),) * 2, xs[0], xs, **options)


def normalised(w, xs, h, x):
    given = jax.nn.silu(jax.nn.standardize(h @ w[0] + x))
    return h + jax.nn.sigmoid(given) * (jnp.sin(jnp.concatenate([given, h], -1) @ w.reshape(-1, H)) - h)


def attending(w, xs, h, x):
    weights = jax.nn.softmax(jnp.einsum("bd,sbd->bs", h @ w[0], xs))
    return jnp.sin(jnp.einsum("bs,sbd->bd", weights, xs) + x)


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, dy: (jnp.clip(dy, -0.3, 0.3),))

# Each with the number of its products that are packed.
CELLS = {
    "layer norm": (looped(normalised), 2),
    "reversed": (looped(normalised, reverse=True, unroll=2), 2),
    "used twice": (looped(lambda w, xs, h, x: jnp.sin(jnp.sin(h @ w[0]) @ w[0] + x)), 2),
    "transposed too": (looped(lambda w, xs, h, x: jnp.sin(jnp.sin(h @ w[0]) @ w[0].T + x)), 2),
    "on the left": (looped(lambda w, xs, h, x: jnp.sin(w[0] @ h.T).T + x), 1),
    "outside any product too": (looped(lambda w, xs, h, x: jnp.sin(h @ w[0] + x) * w[0, 1] + w[0].sum()), 1),
    "normalised weights": (looped(lambda w, xs, h, x: jnp.sin(h @ (w[0] @ w[1] / jnp.linalg.norm(w)) + x)), 1),
    "block-diagonal": (
        looped(
            lambda w, xs, h, x: jnp.sin(jnp.einsum("bgi,gio->bgo", h.reshape(B, 2, 2), w[:, :2, :2]).reshape(B, H) + x)
        ),
        1,
    ),
    "attention over a memory": (looped(attending), 1),
    "stopped weights": (looped(lambda w, xs, h, x: jnp.sin(h @ lax.stop_gradient(w[0]) + x @ w[1])), 1),
    "a stopped state": (looped(lambda w, xs, h, x: h + jnp.sin(lax.stop_gradient(h) @ w[0] + x)), 1),
    "weights that change": (looped(lambda w, xs, h, x: jnp.sin(h @ (w[0] + x[0]))), 0),
    "mapped rows": (lambda w, xs: jax.vmap(looped(normalised), (None, 1))(w, xs), 2),
    "an ensemble": (lambda w, xs: jax.vmap(looped(normalised), (0, None))(jnp.stack([w, -w]), xs), 2),
    "nested": (lambda w, xs: lax.scan(lambda s, _: (looped(normalised)(w, s)[1], None), xs, length=2)[0], 2),
    "under checkpoint": (jax.checkpoint(looped(normalised), policy=jax.checkpoint_policies.dots_saveable), 2),
}


@pytest.mark.smoke
@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", CELLS)
def test_cells(name):
    function, count = CELLS[name]
    assert assert_same(function, WEIGHTS, XS).count("packed_product") == count


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_loop_with_a_users_rule_stays(is_hidden):
    hiding = jax.custom_jvp(lambda x: x)
    hiding.defjvp(lambda xs, dxs: (clipped(*xs), *dxs))
    function = looped(lambda w, xs, h, x: jax.jit(hiding if is_hidden else clipped)(jnp.sin(h @ w[0] + x)))
    found = assert_same(function, WEIGHTS, XS[None], outside=lambda own: jax.vmap(own, (None, 0)), forward=False)
    assert found == ["dense"]


def test_jaxs_own_rules_are_no_hindrance():
    function = looped(lambda w, xs, h, x: jax.nn.log_softmax(jax.nn.softplus(jax.nn.relu(h @ w[0]) + x)))
    assert assert_same(function, WEIGHTS, XS) == ["packed_product"]


@pytest.mark.parametrize("outside", [jax.vmap, lambda f: jax.vmap(f, (None, 0))], ids=["both", "data"])
def test_mapped_outside(outside):
    weights = WEIGHTS if outside is not jax.vmap else np.stack([WEIGHTS, -WEIGHTS])
    assert "packed_product" in assert_same(looped(normalised), weights, np.stack([XS, XS / 2]), outside=outside)


@pytest.mark.smoke
def test_derivatives_to_the_third_order():
    def third(function):
        first = jax.grad(lambda w, xs: jnp.sin(function(w, xs)[1]).mean())
        return derivatives(jax.grad(lambda w, xs: (first(w, xs) ** 2).sum(), (0, 1)), WEIGHTS, XS[:4])

    function = looped(lambda w, xs, h, x: jnp.sin(jnp.sin(h @ w[0]) @ w[0].T + x))
    assert_alike(third(jx.accelerate(function)), third(function), 1e-4)


def test_keys_counters_and_results_that_do_not_move():
    """What does not depend on the weights may go on to something that has no derivative."""

    def loss(w):
        def step(state, x):
            h, key, count, level = state
            key, own = jax.random.split(key)
            h = jnp.sin(h @ w[0] + x) + jax.random.normal(own, h.shape)
            return (h, key, count + 1, jnp.cos(level)), (h.argmax(), h)

        (_, _, count, level), (best, hs) = lax.scan(step, (XS[0], jax.random.key(0), 0, 0.5), XS)
        return hs.var() * jax.pure_callback(np.square, jax.ShapeDtypeStruct((), np.float32), level) + count + best.sum()

    assert "packed_product" in assert_same(loss, WEIGHTS)


def test_in_chunks(monkeypatch):
    monkeypatch.setattr(memory, "steps_in_room", lambda *_: 4)
    assert assert_same(looped(normalised, reverse=True), WEIGHTS, XS[:5]).count("packed_product") == 4


def test_in_bfloat16():
    narrow = [array.astype(jnp.bfloat16) for array in (WEIGHTS, XS)]
    function = looped(lambda w, xs, h, x: jnp.sin(h @ w[0] / 2 + x))
    assert "packed_product" in assert_same(function, *narrow, tolerance=4e-2)
    assert_alike(
        derivatives(jx.accelerate(function, dtype=jnp.bfloat16), WEIGHTS, XS), derivatives(function, WEIGHTS, XS), 3e-2
    )


def test_under_shard_map():
    mesh = jax.make_mesh((3,), ("a",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:3])
    rows = jax.P(None, "a")
    function = jax.shard_map(looped(normalised), mesh=mesh, in_specs=(jax.P(), rows), out_specs=(jax.P("a"), rows))
    assert "packed_product" in assert_same(function, WEIGHTS, XS)


def test_a_repeated_eager_gradient_compiles_nothing():
    def step(state, x):
        return (jnp.sin(state[0] @ WEIGHTS[0] + x), state[1]), None

    gradient = jax.grad(jx.accelerate(lambda xs: lax.scan(step, (xs[0], 0), xs)[0][0].sum()))
    gradient(XS)
    with compilations() as stock:
        jax.grad(lambda xs: lax.scan(step, (xs[0], 0), xs)[0][0].sum())(XS)
    with compilations() as ours:
        gradient(XS)
    assert len(ours) <= len(stock)


def compiled_gradient(width):
    w, xs = jax.ShapeDtypeStruct((width, 3 * width), np.float32), jax.ShapeDtypeStruct((50, 16, width), np.float32)
    function = jx.accelerate(looped(lambda w, xs, h, x: jnp.sin(h @ w)[:, :width] + x))
    return jax.jit(jax.grad(lambda w, xs: function(w, xs)[1].var())).lower(w, xs).compile()


def test_no_loop_carries_a_gradient_of_the_weights(by_size):
    compiled = compiled_gradient(128)
    loops = re.findall(r"= \((.*?)\) while\(", compiled.as_text())
    assert len(loops) == 2 and not any("[128,384]" in one for one in loops)
    assert sorted(targets(compiled)) == ["dense_backward", "dense_forward", "dense_forward"]


def test_a_tiny_loop_stays_with_xla(by_size):
    assert not targets(compiled_gradient(16))


@pytest.mark.smoke
def test_an_outer_derivative_in_something_else():
    """The first carry moves with the weights alone, and the second with the outer variable too."""

    def function(w, scale):
        def step(state, x):
            return (jnp.sin(state[0] @ w[0] + x), jnp.sin(state[1] @ w[1] * scale)), None

        return sum(map(jnp.sum, lax.scan(step, (XS[0], XS[1]), XS)[0]))

    def outer(function):
        return jax.jit(jax.value_and_grad(lambda scale: (jax.grad(function)(WEIGHTS, scale) ** 2).sum()))(0.7)

    assert_alike(outer(jx.accelerate(function)), outer(function))


@pytest.mark.parametrize("name", ["layer norm", "stopped weights"])
def test_a_symbolic_number_of_steps(name):
    def gradient(function):
        return jax.jit(jax.grad(lambda w, xs: function(w, xs)[1].var()))

    function, steps = CELLS[name][0], jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"t, {B}, {H}"), np.float32)
    exported = jax.export.export(gradient(jx.accelerate(function)), disabled_checks=jx.export_checks())(WEIGHTS, steps)
    assert "jax_xsmm_dense" in exported.mlir_module()
    assert_alike(exported.call(WEIGHTS, XS), gradient(function)(WEIGHTS, XS))
