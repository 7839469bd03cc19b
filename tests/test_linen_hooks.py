"""Our linen layers among users' own code: interceptors, subclasses and checkpoints that do not fit."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import errors, nnx
from flax_cases import HIDDEN, INPUTS, RESETS, X, assert_same, run

import jax_xsmm as jx
from jax_xsmm import linen as xnn

KEY = jax.random.key(0)


def adapter(call, args, kwargs, context):
    """Adds weights of its own to every dense layer, as LoRA does."""
    y = call(*args, **kwargs)
    if not isinstance(context.module, nn.Dense):
        return y
    return y + args[0] @ context.module.scope.param("extra", nn.initializers.normal(), (args[0].shape[-1], y.shape[-1]))


def adapted(function):
    def call(*args):
        with nn.intercept_methods(adapter):
            return function(*args)

    return call


def model_of(library):
    return nn.Sequential([library.RNN(nn.GRUCell(HIDDEN)), library.Dense(2)])


@pytest.mark.parametrize(
    ("library", "wrap"),
    [
        (xnn, adapted),
        (nn, lambda function: xnn.accelerate(adapted(function))),
        (nn, lambda function: adapted(xnn.accelerate(function))),
    ],
    ids=["ours", "inside accelerate", "outside accelerate"],
)
def test_an_interceptor_keeps_its_weights_and_its_effect(library, wrap):
    expected, variables = adapted(model_of(nn).init_with_output)(KEY, X)
    assert_same(wrap(model_of(library).init)(KEY, X), variables, 0)
    assert_same(wrap(model_of(library).apply)(variables, X), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda library: library.Dense(2, dtype=jnp.float16),
        lambda library: library.RNN(nn.MGUCell(2)),
        lambda library: library.Bidirectional(nn.RNN(nn.GRUCell(2)), library.RNN(nn.GRUCell(2))),
    ],
)
def test_each_call_is_captured_once(make):
    ours, stock = (make(library).init(KEY, X, capture_intermediates=True, mutable=True) for library in (xnn, nn))
    assert_same(ours, stock)


def test_a_subclass_that_may_apply_its_own_activation_is_refused():
    class Gated(xnn.Dense):
        activation: object = nn.sigmoid

        @nn.compact
        def __call__(self, x):
            return self.activation(super().__call__(x))

    class Rectified(xnn.Dense):
        activation: object = "relu"

    with pytest.raises(TypeError, match="Gated must rename its field"):
        Gated(2).init(KEY, X)
    y, variables = nn.remat(Rectified)(2).init_with_output(KEY, X)
    assert_same(y, nn.relu(nn.Dense(2).apply(variables, X)))


def test_the_halves_of_a_bidirectional_get_arrays_and_resets():
    class Doubling(xnn.RNN):
        def __call__(self, x, **arguments):
            return super().__call__(2 * x, **arguments)

    ours, plain = (xnn.Bidirectional(half(nn.GRUCell(2)), half(nn.GRUCell(2))) for half in (Doubling, nn.RNN))
    variables = plain.init(KEY, X)
    actual, kernels = run(lambda x: ours.apply(variables, x, resets=RESETS), X)
    assert kernels == ["recurrent_forward"] * 2
    assert_same(actual, plain.apply(variables, 2 * X, resets=RESETS))


def test_a_checkpoint_that_does_not_fit_gets_the_errors_of_flax():
    variables = nn.RNN(nn.LSTMCell(3)).init(KEY, X)
    with pytest.raises(errors.ScopeParamShapeError):
        xnn.RNN(nn.LSTMCell(5)).apply(variables, X)
    del variables["params"]["cell"]["hf"]
    with pytest.raises(errors.ScopeParamNotFoundError, match="hf"):
        xnn.RNN(nn.LSTMCell(3)).apply(variables, X)
    ours, stock = (one.RNN(nn.LSTMCell(3)).apply(variables, X, mutable="params", rngs=KEY) for one in (xnn, nn))
    assert_same(ours, stock)


def test_an_epsilon_for_each_channel_is_left_to_flax():
    ours, stock = (library.BatchNorm(False, epsilon=jnp.arange(INPUTS) / 4) for library in (xnn, nn))
    assert_same(ours.init_with_output(KEY, X), stock.init_with_output(KEY, X))
    assert "epsilon has axes" in str(jx.explain(ours.init, KEY, X))


def test_an_axis_out_of_range_is_refused():
    with pytest.raises(ValueError, match="axis -4"):
        xnn.BatchNorm(False, axis=-4).init(KEY, X)


@pytest.mark.parametrize("wrong", [3, nnx.Dropout(0.5)])
def test_accelerate_refuses_what_it_cannot_accelerate(wrong):
    with pytest.raises(TypeError, match="function of linen layers"):
        xnn.accelerate(wrong)
