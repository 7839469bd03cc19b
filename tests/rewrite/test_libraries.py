"""Models of Flax, Haiku, Equinox and Keras, unedited."""

import os

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from rewrite.checks import CELLS, assert_alike, assert_same, found, noise, only

import jax_xsmm as jx

X, KEY = noise(0, 3, 5, 2), jax.random.key(0)
DONE = noise(1, 3, 5) > 0.3
slow = pytest.mark.slow


def filled(init, *args):
    """Variables of the right shapes, without compiling their initialisers. None is zero, as a bias's would be."""
    leaves, tree = jax.tree.flatten(jax.eval_shape(init, *args))
    return tree.unflatten([noise(seed, *leaf.shape, scale=0.5) for seed, leaf in enumerate(leaves)])


def cases(quick, **builders):
    """All are traced. The slow tests run those that are not `quick`."""
    runs = [pytest.param(one, True, id=name, marks=() if name in quick else slow) for name, one in builders.items()]
    traces = [pytest.param(one, False, id=f"{name} traced") for name, one in builders.items() if name not in quick]
    return pytest.mark.parametrize(("case", "runs"), runs + traces)


def check(runs, expected, function, *args):
    names = assert_same(function, *args) if runs else found(jx.accelerate(function), *args)
    assert only(names, *CELLS, "batch_norm", *expected) == expected, jx.explain(jx.accelerate(function), *args)


class ResettingGru(nn.Module):
    """As in recurrent PPO."""

    @nn.compact
    def __call__(self, x):
        def step(cell, h, inputs):
            x, done = inputs
            return cell(jnp.where(done[:, None], cell.initialize_carry(KEY, x.shape), h), x)

        scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False}, in_axes=1, out_axes=1)
        return scan(nn.GRUCell(4), jnp.ones((3, 4)), (x, DONE))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        y = nn.gelu(nn.DenseGeneral((2, 3))(x))
        y = nn.Dropout(0.3, deterministic=False)(nn.DenseGeneral(2, (-2, -1))(y))
        return nn.relu(nn.BatchNorm(False)(y) + x)


LENGTHS = {"seq_lengths": np.array([5, 2, 1]), "return_carry": True}


@pytest.mark.sampled(2)
@cases(
    ["lengths", "scan", "block"],
    lengths=(nn.RNN(nn.OptimizedLSTMCell(4)), LENGTHS, ["lstm"]),
    reversed=(nn.RNN(nn.LSTMCell(4), reverse=True, keep_order=True), LENGTHS, ["lstm"]),
    bidirectional=(nn.Bidirectional(nn.RNN(nn.GRUCell(4)), nn.RNN(nn.SimpleCell(3))), LENGTHS, ["gru", "rnn"]),
    minimal=(nn.RNN(nn.MGUCell(4)), {}, ["gru"]),  # A GRU whose r is its z.
    unknown=(nn.RNN(nn.GRUCell(4, gate_fn=nn.hard_sigmoid)), {}, []),
    scan=(ResettingGru(), {}, ["gru"]),
    block=(Block(), {}, ["dense", "dense", "batch_norm"]),
)
def test_linen(case, runs):
    model, options, expected = case

    def function(variables, x):
        return model.apply(variables, x, **options, rngs={"dropout": KEY}, mutable=["batch_stats"])

    check(runs, expected, function, filled(model.init, KEY, X), X)


class Stateful(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.norm = nnx.Linear(2, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        y = self.dropout(nnx.relu(self.norm(self.linear(x))))
        self.sow(nnx.Intermediate, "seen", y)
        return y


@pytest.fixture(scope="module")
def stateful():
    return nnx.jit(lambda: Stateful(nnx.Rngs(0)))()


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda wrap, model: wrap(lambda model, x: model(x))(model, X), marks=pytest.mark.smoke),
        lambda wrap, model: wrap(model)(X),
        lambda wrap, model: wrap(model.__call__)(x=X),
        lambda wrap, model: nnx.jit(nnx.grad(wrap(lambda model, x: (model(x) ** 2).sum())))(model, X),
        lambda wrap, model: wrap(lambda both, norm: both["a"](X) + norm(both["b"](X)))(
            {"a": model, "b": model}, model.norm
        ),
    ],
    ids=["argument", "model", "method", "gradient", "shared"],
)
def test_an_nnx_model_is_updated(stateful, call):
    ours, theirs = nnx.clone(stateful), nnx.clone(stateful)
    kernel = ours.linear.kernel

    def jitted(fn):
        if isinstance(owner := getattr(fn, "__self__", fn), nnx.Module):
            return lambda x: nnx.jit(lambda model, x: model(x))(owner, x)
        return nnx.jit(fn)

    assert_alike(call(jx.accelerate, ours), call(jitted, theirs), 1e-4)
    assert_alike(nnx.state(ours), nnx.state(theirs))
    assert ours.linear.kernel is kernel


def test_an_nnx_model_is_returned_as_itself_and_keeps_what_did_not_change(stateful):
    model = nnx.clone(stateful)
    kernel = model.linear.kernel.get_value()
    assert jx.accelerate(lambda model: model)(model) is model
    assert model.linear.kernel.get_value() is kernel


@cases(
    [],
    lstm=(nnx.OptimizedLSTMCell, ["lstm"]),
    apart=(nnx.LSTMCell, ["lstm"]),
    gru=(nnx.GRUCell, ["gru"]),
    simple=(nnx.SimpleCell, ["rnn"]),
)
def test_nnx_rnn(case, runs):
    model = nnx.eval_shape(lambda: nnx.RNN(case[0](2, 4, rngs=nnx.Rngs(0)), rngs=False))
    graph, state = nnx.split(model)

    def function(state, x):
        return nnx.merge(graph, state)(x, **LENGTHS, rngs=nnx.Rngs(0))

    check(runs, case[1], function, filled(lambda state: state, state), X)


def unrolled(core):
    def function(x):
        cell = core()
        inputs = (x, DONE) if isinstance(cell, hk.ResetCore) else x
        return hk.dynamic_unroll(cell, inputs, cell.initial_state(3), time_major=False)

    return function


@cases(
    ["gru"],
    lstm=(unrolled(lambda: hk.LSTM(4)), ["lstm"]),
    gru=(unrolled(lambda: hk.GRU(4)), ["gru_reset_before"]),
    vanilla=(unrolled(lambda: hk.VanillaRNN(4)), ["rnn"]),
    resets=(unrolled(lambda: hk.ResetCore(hk.LSTM(4))), ["lstm"]),
    deep=(
        unrolled(lambda: hk.DeepRNN([hk.LSTM(4), jax.nn.relu, hk.GRU(3), hk.Linear(2)])),
        ["lstm", "gru_reset_before"],
    ),
    norm=(lambda x: jax.nn.relu(hk.BatchNorm(True, True, 0.9)(hk.nets.MLP([4, 3])(x), True)), ["batch_norm"]),
)
def test_haiku(case, runs):
    model = hk.transform_with_state(case[0])
    parameters, state = filled(model.init, KEY, X)
    state = jax.tree.map(lambda array: array if array.ndim else np.int32(2), state)  # The counters of the averages.
    check(runs, case[1], lambda parameters, state, x: model.apply(parameters, state, KEY, x), parameters, state, X)


@cases(["lstm"], lstm=(eqx.nn.LSTMCell, ["lstm"]), gru=(eqx.nn.GRUCell, ["gru"]))
def test_equinox_cells(case, runs):
    def function(cell, x):
        def sequence(x):
            h = jnp.zeros(4)
            return jax.lax.scan(lambda state, x: (cell(x, state), None), (h, h) if case[1] == ["lstm"] else h, x)[0]

        return jax.vmap(sequence)(x)

    check(runs, case[1], function, filled(lambda: case[0](2, 4, key=KEY)), X)


def test_an_equinox_model_with_functions_for_leaves():
    model = eqx.filter_jit(lambda: eqx.nn.MLP(2, 3, 4, 1, key=KEY))()
    assert assert_same(lambda model, x: jax.vmap(model)(x), model, X[0]) == ["dense"] * 2
    assert_alike(jx.accelerate(model)(X[0, 0]), eqx.filter_jit(model)(X[0, 0]))


@pytest.fixture(scope="module")
def keras():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    return keras


@cases(
    ["lstm", "norm"],
    lstm=(lambda layers: layers.LSTM(4, return_sequences=True, return_state=True, go_backwards=True), ["lstm"]),
    last=(lambda layers: layers.LSTM(4, dropout=0.3), ["lstm"]),
    gru=(lambda layers: layers.GRU(4, return_sequences=True), ["gru"]),
    gru_before=(lambda layers: layers.GRU(4, reset_after=False), ["gru_reset_before"]),
    simple=(lambda layers: layers.SimpleRNN(4, return_sequences=True), ["rnn"]),
    both_ways=(lambda layers: layers.Bidirectional(layers.GRU(4)), ["gru", "gru"]),
    norm=(lambda layers: layers.BatchNormalization(), ["batch_norm"]),
    layer_norm=(lambda layers: layers.LayerNormalization(), ["layer_norm"]),
    rms_norm=(lambda layers: layers.RMSNormalization(), ["rms_norm"]),
    group_norm=(lambda layers: layers.GroupNormalization(2, axis=-1), ["group_norm"]),
    one_group=(lambda layers: layers.GroupNormalization(1), ["group_norm"]),
    dropout=(lambda layers: layers.Dropout(0.4, seed=1), []),
)
def test_keras(keras, case, runs):
    layer = case[0](keras.layers)
    with keras.StatelessScope(initialize_variables=False):  # So that no initialiser is compiled.
        layer.build(X.shape)
    variables = [
        [
            noise(seed, *one.shape, scale=0.5) if one.dtype == "float32" else np.ones(one.shape, one.dtype)
            for seed, one in enumerate(group)
        ]
        for group in (layer.trainable_variables, layer.non_trainable_variables)
    ]
    check(runs, case[1], lambda variables, x: layer.stateless_call(*variables, x, training=True), variables, X)
