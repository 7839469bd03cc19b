"""Libraries and users that change Flax or JAX under our layers get what stock Flax would give them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.flax_cases import HIDDEN, INPUTS, LENGTHS, RESETS, X, assert_same, disturbed, run, scrambled

import jax_xsmm as jx
from jax_xsmm import linen as xnn
from jax_xsmm import nnx as xnnx

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:qwix")

KEY = jax.random.key(0)
INITIALIZERS = {"kernel_init": scrambled, "recurrent_kernel_init": scrambled}


@pytest.fixture(params=["int4", "lora"])
def adapt(request):
    """Applies Qwix to a model."""
    qwix = pytest.importorskip("qwix")
    if request.param == "int4":
        return lambda model, *x: qwix.quantize_model(model, qwix.QtProvider([qwix.QtRule(weight_qtype="int4")]), *x)
    initializers = {"lora_a_initializer": scrambled, "lora_b_initializer": scrambled}
    # Qwix cannot add variables inside nnx's scan, to stock layers either.
    provider = qwix.LoraProvider(module_path="(?!rnn/).*", rank=2, alpha=1.0, **initializers)

    def with_lora(model, *x):
        return qwix.apply_lora_to_model(model, provider, *x, **({"rngs": nnx.Rngs(0)} if x else {}))

    return with_lora


class LinenModel(nn.Module):
    library: object

    @nn.compact
    def __call__(self, x):
        x = self.library.Dense(INPUTS, kernel_init=scrambled)(x)
        return self.library.RNN(nn.SimpleCell(HIDDEN, **INITIALIZERS))(x)


class NnxModel(nnx.Module):
    def __init__(self, library):
        rngs = nnx.Rngs(0)
        self.linear = library.Linear(INPUTS, INPUTS, kernel_init=scrambled, rngs=rngs)
        self.rnn = library.RNN(nnx.SimpleCell(INPUTS, HIDDEN, rngs=rngs, **INITIALIZERS))

    def __call__(self, x):
        return self.rnn(self.linear(x))


def test_qwix_with_linen(adapt):
    stock, ours = adapt(LinenModel(nn)), adapt(LinenModel(xnn))
    variables = jax.jit(stock.init)(KEY, X)
    assert jax.eval_shape(ours.init, KEY, X) == jax.eval_shape(stock.init, KEY, X)
    expected, _ = run(stock.apply, variables, X)
    assert not np.allclose(expected, run(LinenModel(nn).apply, variables, X)[0], atol=1e-3)
    for apply in ours.apply, xnn.accelerate(stock.apply):
        assert_same(run(apply, variables, X)[0], expected)


def test_qwix_with_nnx(adapt):
    def outputs(model):
        return run(lambda model, x: nnx.clone(model)(x), model, X)[0]

    stock = adapt(NnxModel(nnx), X)
    expected = outputs(stock)
    assert not np.allclose(expected, outputs(NnxModel(nnx)), atol=1e-3)
    for model in adapt(NnxModel(xnnx), X), adapt(xnnx.accelerate(NnxModel(nnx)), X), xnnx.accelerate(stock):
        assert_same(outputs(model), expected)


def test_the_kernels_return_once_the_patch_is_gone(kernels, monkeypatch):
    layer, product = xnnx.Linear(INPUTS, HIDDEN, kernel_init=scrambled, rngs=nnx.Rngs(0)), jax.lax.dot_general
    with monkeypatch.context() as patch:
        patch.setattr(jax.lax, "dot_general", lambda *args, **kwargs: product(*args, **kwargs))
        assert "dot_general is patched" in jx.explain(layer, X)[0].reason
    assert run(layer, X)[1] == ["dense_forward"]


@pytest.mark.parametrize("owner", [lambda cell: cell, lambda cell: cell.dense_h], ids=["cell", "layer"])
def test_an_nnx_cell_with_one_more_variable_is_left_to_flax(owner):
    rnn = xnnx.RNN(nnx.GRUCell(INPUTS, HIDDEN, rngs=nnx.Rngs(0), **INITIALIZERS))
    owner(rnn.cell).later_bias = nnx.Param(jnp.ones(HIDDEN))
    (entry,) = jx.explain(rnn, X)
    assert not entry.native and "other variables" in entry.reason


@pytest.mark.sampled(2)
@pytest.mark.parametrize("gate", [jax.nn.sigmoid, jax.nn.hard_sigmoid], ids=["native", "stock"])
@pytest.mark.parametrize("flax", [nn, nnx], ids=["linen", "nnx"])
def test_our_classes_may_take_the_place_of_those_of_flax(monkeypatch, flax, gate):
    def outputs(x):
        if flax is nn:
            rnns = [nn.RNN(nn.GRUCell(HIDDEN, gate_fn=gate, **INITIALIZERS)) for _ in range(2)]
            return nn.Bidirectional(*rnns).init_with_output(KEY, x)[0]
        rnn = nnx.RNN(nnx.GRUCell(INPUTS, HIDDEN, gate_fn=gate, rngs=nnx.Rngs(0), **INITIALIZERS))
        return nnx.Bidirectional(rnn, nnx.clone(rnn))(x)

    expected, _ = run(lambda x: outputs(x), X)
    ours = xnn if flax is nn else xnnx
    for name in set(ours.__all__) - {"accelerate"}:
        monkeypatch.setattr(flax, name, getattr(ours, name))
    actual, kernels = run(lambda x: outputs(x), X)
    assert_same(actual, expected)
    assert ("recurrent_forward" in kernels) == (gate is jax.nn.sigmoid)


@pytest.mark.parametrize("gate", [jax.nn.sigmoid, jax.nn.hard_sigmoid], ids=["native", "stock"])
@pytest.mark.parametrize("flax", [nn, nnx], ids=["linen", "nnx"])
def test_resets_and_lengths_may_be_floats(flax, gate):
    if flax is nn:
        model = xnn.RNN(nn.GRUCell(HIDDEN, gate_fn=gate))
        shapes = jax.eval_shape(model.init, KEY, X)
        rnn = model.bind(disturbed(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)))
    else:
        rnn = xnnx.RNN(nnx.GRUCell(INPUTS, HIDDEN, gate_fn=gate, rngs=nnx.Rngs(0), **INITIALIZERS))

    def outputs(resets, lengths):
        if flax is nn:
            return model.apply(rnn.variables, X, resets=resets, seq_lengths=lengths, reverse=True)
        return nnx.clone(rnn)(X, resets=resets, seq_lengths=lengths, reverse=True)

    assert_same(run(outputs, np.float32(RESETS), np.float32(LENGTHS))[0], run(outputs, RESETS, LENGTHS)[0], 0)


def test_a_default_algorithm_leaves_products_to_flax():
    with jax.default_matmul_precision("F32_F32_F32"):
        entries = jx.explain(NnxModel(xnnx), X)
    assert len(entries) == 2 and all("precision is an algorithm" in entry.reason for entry in entries)
