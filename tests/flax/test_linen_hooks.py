"""Our linen layers among users' own code: interceptors, subclasses and checkpoints that do not fit."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import errors
from support.flax_cases import HIDDEN, INPUTS, RESETS, X, assert_same, run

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


@pytest.mark.parametrize(("collection", "kind"), [("extra", nn.Dense), ("params", nn.GRUCell)])
def test_an_interceptor_may_keep_its_weights_anywhere_in_the_cell(collection, kind):
    def scaling(call, args, kwargs, context):
        if not isinstance(context.module, kind) or context.method_name != "__call__":
            return call(*args, **kwargs)
        return call(*args[:-1], args[-1] * context.module.scope.variable(collection, "factor", jnp.float32, 3).value)

    layers = [library.RNN(nn.GRUCell(2), variable_broadcast=["params", "extra"]) for library in (xnn, nn)]
    with nn.intercept_methods(scaling):
        assert_same(*(layer.init_with_output(KEY, X) for layer in layers))


def test_a_cell_with_a_learned_carry_stays_native_even_if_mutable():
    class Learned(nn.GRUCell):
        def setup(self):
            self.start = self.param("start", nn.initializers.ones, (self.features,))

        def initialize_carry(self, key, shape):
            return jnp.broadcast_to(self.start, (*shape[:-1], self.features))

    expected, variables = nn.RNN(Learned(2)).init_with_output(KEY, X)
    assert_same(xnn.RNN(Learned(2)).init_with_output(KEY, X), (expected, variables))
    assert [entry.name for entry in jx.explain(xnn.RNN(Learned(2)).apply, variables, X, mutable=True)] == ["gru"]


def test_a_later_base_class_keeps_its_call():
    class Negated(nn.Bidirectional):
        def __call__(self, x):
            return -super().__call__(x)

    class Both(xnn.Bidirectional, Negated):
        pass

    plain, both = (kind(nn.RNN(nn.GRUCell(2)), nn.RNN(nn.GRUCell(2))) for kind in (xnn.Bidirectional, Both))
    assert_same(both.init_with_output(KEY, X, resets=RESETS)[0], -plain.init_with_output(KEY, X, resets=RESETS)[0])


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

    class WithoutDefault(xnn.Dense):
        activation: object

        @nn.compact
        def __call__(self, x):
            return self.activation(super().__call__(x))

    for kind in (Gated, WithoutDefault):
        with pytest.raises(TypeError, match=f"{kind.__name__} must rename its field"):
            kind(2, activation=nn.sigmoid).init(KEY, X)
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


def test_accelerate_refuses_what_is_no_function():
    with pytest.raises(TypeError, match="function of linen layers"):
        xnn.accelerate({"params": {}})
