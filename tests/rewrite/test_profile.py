"""`jx.profile` names the kinds of work and their lines. No duration is tested, only how time is shared out."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from rewrite.checks import KERNEL, XS, X, layer, noise, recurrent

import jax_xsmm as jx
from jax_xsmm._rewrite.report.timeline import Span, shares

pytestmark = pytest.mark.smoke

BIG = noise(0, 128, 128)


def line_of(function, offset):
    return f"{inspect.getsourcefile(function)}:{inspect.getsourcelines(function)[1] + offset}"


def sources(profile, kind):
    return {cost.source for cost in profile if cost.kind == kind}


def test_kinds_and_lines():
    def step(x):
        y = jx.dense(x, x, activation="relu")
        y = jx.layer_norm(y)
        y = y @ x
        y = jnp.sort(y)
        return jx.dense(y, x, activation="relu")

    profile = jx.profile(jax.jit(step), x=BIG)
    expected = {"dense": [1, 5], "layer_norm": [2], "XLA products": [3], "XLA sorts": [4]}
    for kind, offsets in expected.items():
        assert sources(profile, kind) == {line_of(step, offset) for offset in offsets}
        assert kind in str(profile)
    assert [len(cost) for cost in profile] == [4] * len(profile) and line_of(step, 4) in str(profile)
    assert sum(cost.share for cost in profile) == pytest.approx(1)
    assert [cost.seconds for cost in profile] == sorted((cost.seconds for cost in profile), reverse=True)


def test_layers_that_are_spelt_alike_keep_their_own_lines():
    def step(x):
        y = jnp.tanh(x @ x)
        return jnp.tanh(y @ x)

    assert sources(jx.profile(jax.jit(jx.accelerate(step)), BIG), "dense") == {line_of(step, 1), line_of(step, 2)}


def test_both_passes_of_a_layer_that_was_found():
    profile = jx.profile(jax.jit(jax.grad(jx.accelerate(lambda kernel: recurrent(kernel, XS).var()))), KERNEL)
    assert sources(profile, "rnn") == sources(profile, "rnn backward") == {line_of(recurrent, 2)}


@pytest.mark.parametrize(("x", "kind"), [(BIG, "XLA products"), (X[:2, :2], "XLA small loops")])
def test_loops(x, kind):
    def step(x):
        return jax.lax.fori_loop(0, 5, lambda _, y: jnp.sin(y @ x), x)

    assert sources(jx.profile(jax.jit(step), x), kind) == {line_of(step, 1)}


def test_programs_of_one_name_are_told_apart():
    first = jax.jit(lambda x: jnp.sort(x))
    second = jax.jit(lambda x: jnp.sort(x[:64]))
    first(BIG), second(BIG)
    for one in first, second:
        assert sources(jx.profile(one, BIG), "XLA sorts") == {line_of(one.__wrapped__, 0)}
    assert len(sources(jx.profile(lambda x: second(first(x)), BIG), "XLA sorts")) == 2


def test_arguments_stay_as_they_were():
    model, x = nnx.BatchNorm(4, rngs=nnx.Rngs(0)), jnp.array(X)
    step = nnx.jit(lambda model, x, key, label: model(layer(KERNEL, x)), donate_argnums=(0, 1), static_argnums=3)
    assert jx.profile(step, model, x, jax.random.key(0), "label")
    np.testing.assert_array_equal(x, X)
    assert not model.mean[...].any()


def test_a_step_with_no_program():
    ((kind, source, _, share),) = profile = jx.profile(lambda: None)
    assert "Python" in kind and (source, share) == ("", 1) and "0% of it on the kernels" in str(profile)


def test_bad_arguments():
    with pytest.raises(TypeError, match="step must be a function"):
        jx.profile(3)
    with pytest.raises(TypeError, match="real arrays"):
        jax.jit(lambda x: jx.profile(jnp.sin, x))(X)


def test_how_time_is_shared():
    spans = [Span("a", 0, 10, 10), Span("b", 6, 20, 25), Span("c", 30, 32, 90), Span("a", 40, 41, 44)]
    assert shares(spans) == {"a": 6 + 2 + 1 + 3, "b": 2 + 10 + 5, "c": 2 + 8}


def test_a_model_with_shared_layers():
    shared = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    model = nnx.Sequential(shared, shared)
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(jx.accelerate(lambda model: model(X).var()))(model))

    assert "dense backward" in str(jx.profile(step, model, optimizer)) and len(jx.explain(step, model, optimizer)) == 4
    assert optimizer.step[...] == 0
