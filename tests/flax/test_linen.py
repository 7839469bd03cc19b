"""Each linen layer against Flax's own: every argument, every fallback, and the additions."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import flax_cases as cases
from support import normal
from support.flax_cases import BF16, HIDDEN, LENGTHS, RESETS, ROWS, SHAPE, STEPS, Case, X, assert_same, run, scrambled

import jax_xsmm as jx
from jax_xsmm import linen as xnn

KEY = jax.random.key(0)


class HalvedDot(nn.Module):
    def __call__(self, *args, **kwargs):
        return cases.halved_dot(*args, **kwargs)


class DoubledCell(nn.GRUCell):
    def __call__(self, carry, inputs):
        return super().__call__(carry, 2 * inputs)


class RenamedCell(nn.GRUCell):
    """It keeps Flax's step."""


class CountingCell(nn.GRUCell):
    @nn.compact
    def __call__(self, carry, inputs):
        self.sow("seen", "inputs", inputs)
        return super().__call__(carry, inputs)


def doubling_promotion(*arrays, dtype):
    return [2 * array for array in arrays]


CASES = {
    "Dense": cases.DENSE
    | {
        "dot_general_cls": Case({"dot_general_cls": HalvedDot}, reason="dot_general is custom"),
        "promote_dtype": Case({"promote_dtype": doubling_promotion}, reason="promote_dtype is custom"),
    },
    "BatchNorm": cases.BATCH_NORM
    | {
        "integer mask": Case(call={"mask": np.array([1, 0, 2, 1, 1])[:, None]}),
        "two axes": Case({"axis": (-1, 1)}),
        "narrow reductions": Case({"force_float32_reductions": False, "param_dtype": BF16}, dtype=BF16),
    },
    "RNN": cases.RNN
    | {
        "init_key": Case(call={"init_key": jax.random.key(7)}, cell_init={"carry_init": scrambled}),
        "collections": Case({"variable_broadcast": True, "variable_carry": "other", "split_rngs": {"params": False}}),
        "subclass": Case(cell=RenamedCell),
        "overridden step": Case(cell=DoubledCell, reason="step of DoubledCell"),
        "another cell": Case(cell="MGUCell", reason="step of MGUCell"),
        "parameters per step": Case(
            {"variable_axes": {"params": 0}, "variable_broadcast": False, "split_rngs": {"params": True}},
            cell="SimpleCell",
            reason="change with time",
        ),
        "sown": Case({"variable_axes": {"seen": 0}}, cell=CountingCell, reason="step of CountingCell"),
    },
    "Bidirectional": cases.BIDIRECTIONAL
    | {"init_key": Case(call={"init_key": jax.random.key(7)}, cell_init={"carry_init": scrambled})},
}
KERNELS = {"Dense": "dense_forward", "BatchNorm": "batch_normalize"}


def build(library, layer, case):
    def cell():
        return (getattr(nn, case.cell) if isinstance(case.cell, str) else case.cell)(HIDDEN, **case.cell_arguments)

    if layer == "Dense":
        return library.Dense(HIDDEN, **case.init)
    if layer == "BatchNorm":
        return library.BatchNorm(**{"use_running_average": False} | case.init)
    if layer == "RNN":
        return library.RNN(cell(), **case.init)
    return library.Bidirectional(nn.RNN(cell()), library.RNN(cell()), **case.init)


@pytest.mark.parametrize(("layer", "case"), cases.each(**CASES))
@pytest.mark.sampled(10)
def test_matches_flax(layer, case):
    with cases.needs_x64(case):
        ours, stock = (build(library, layer, case) for library in (xnn, nn))
        (initial, variables), _ = run(lambda key: [one.init(key, case.x, **case.call) for one in (ours, stock)], KEY)
        assert_same(initial, variables, 0)
        variables = cases.disturbed(variables)

        def apply(module, parameters, x, **call):
            return module.apply(variables | {"params": parameters}, x, **call, mutable=["batch_stats", "seen"])

        functions = (functools.partial(apply, module) for module in (ours, stock))
        cases.compare(case, *functions, variables["params"], KERNELS.get(layer, "recurrent_forward"))


@pytest.mark.parametrize("layer", CASES)
def test_every_argument_of_flax_has_a_case(layer):
    stock, positional = getattr(nn, layer), {"features", "cell", "forward_rnn", "backward_rnn"}
    assert cases.arguments(stock.__init__) - positional == cases.covered(CASES[layer], "init")
    assert cases.arguments(stock.__call__) == cases.covered(CASES[layer], "call")


@pytest.mark.parametrize("cell", cases.CELLS)
def test_every_argument_of_a_cell_has_a_case(cell):
    assert cases.arguments(getattr(nn, cell).__init__) - {"features"} <= cases.covered(CASES["RNN"], "cell_init")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("activation", ["gelu", nn.relu, jnp.sin])
@pytest.mark.parametrize("falls_back", [False, True])
def test_activation_and_residual(activation, falls_back):
    function = getattr(nn, activation) if isinstance(activation, str) else activation
    residual = normal(1, *SHAPE)
    with jax.enable_x64(falls_back):
        options = {"bias_init": scrambled, "param_dtype": jnp.float64 if falls_back else jnp.float32}
        dense, norm = nn.Dense(HIDDEN, **options), nn.BatchNorm(True, **options)
        variables = dense.init(KEY, X), norm.init(KEY, X)

        def stock(variables, x, residual):
            return (function(dense.apply(variables[0], x)), function(norm.apply(variables[1], x) + residual)), ()

        def ours(variables, x, residual):
            y = xnn.Dense(HIDDEN, activation=activation, **options).apply(variables[0], x)
            z = xnn.BatchNorm(True, activation=activation, **options).apply(variables[1], x, residual=residual)
            return (y, z), ()

        actual, kernels = run(cases.with_gradients(ours), variables, X, residual)
        assert_same(actual, run(cases.with_gradients(stock), variables, X, residual)[0])
        assert {"dense_forward", "batch_normalize"} <= set(kernels) or (falls_back and not kernels)


@pytest.mark.parametrize("reverse", [False, True])
def test_resets_separate_episodes_on_any_cell(reverse):
    variables = cases.disturbed(nn.RNN(nn.GRUCell(HIDDEN)).init(KEY, X))
    stock = functools.partial(nn.RNN(nn.GRUCell(HIDDEN)).apply, variables)
    expected = cases.episode_by_episode(stock, X, RESETS, LENGTHS, reverse)
    case = Case(call={"seq_lengths": LENGTHS, "reverse": reverse, "keep_order": True, "return_carry": True})

    def observe(cell, x):
        return run(lambda x: case.without_padding(xnn.RNN(cell).apply(variables, x, resets=RESETS, **case.call)), x)

    native, kernels = observe(nn.GRUCell(HIDDEN), X)
    assert kernels == ["recurrent_forward"]
    assert_same(native[1], expected)
    for cell, x in ((DoubledCell(HIDDEN), X / 2), (nn.remat(nn.GRUCell)(HIDDEN), X)):
        fallback, kernels = observe(cell, x)
        assert not kernels
        assert_same(fallback, native)


@pytest.mark.parametrize("cell", [nn.GRUCell, DoubledCell])
def test_bidirectional_resets(cell):
    ours, stock = (library.Bidirectional(nn.RNN(cell(HIDDEN)), nn.RNN(cell(HIDDEN))) for library in (xnn, nn))
    resets = np.broadcast_to(np.arange(STEPS) == 2, (ROWS, STEPS))
    variables = ours.init(KEY, X, resets=resets)
    actual, kernels = run(lambda x: ours.apply(variables, x, resets=resets), X)
    assert_same(actual, jnp.concatenate([stock.apply(variables, part) for part in (X[:, :2], X[:, 2:])], axis=1))
    assert kernels.count("recurrent_forward") == (2 if cell is nn.GRUCell else 0)


def test_resets_on_a_cell_with_several_feature_axes():
    x, cell = normal(0, 2, 4, 3, 2), nn.ConvLSTMCell(2, (3,))
    variables = nn.RNN(cell).init(KEY, x)
    actual = xnn.RNN(cell).apply(variables, x, resets=np.array([[False, False, True, False]] * 2))
    assert_same(actual, nn.RNN(cell).apply(variables, x.reshape(4, 2, 3, 2)).reshape(2, 4, 3, 2))


def test_resets_on_a_cell_that_is_a_plain_module():
    class Total(nn.Module):
        num_feature_axes = 1

        def __call__(self, carry, inputs):
            return carry + inputs, carry + inputs

    resets, x = np.array([False, False, True, False]), jnp.ones((4, 1))
    assert xnn.RNN(Total()).apply({}, x, initial_carry=jnp.zeros(1), resets=resets).ravel().tolist() == [1, 2, 1, 2]


@pytest.mark.parametrize("cell", [nn.GRUCell, DoubledCell])
def test_bad_calls(cell):
    init = functools.partial(jax.eval_shape, lambda **call: xnn.RNN(cell(HIDDEN)).init(KEY, X, **call))
    with pytest.raises(ValueError, match="resets"):
        init(resets=RESETS.T)
    with pytest.raises(TypeError, match="resets"):
        init(resets=RESETS.astype(np.complex64))
    with pytest.raises(TypeError, match="lengths"):
        init(lengths=LENGTHS)


def test_a_row_of_length_zero_keeps_its_carry():
    rnn, initial = xnn.RNN(nn.GRUCell(HIDDEN), return_carry=True), cases.carry(1)
    (carry, outputs), _ = rnn.init_with_output(KEY, X, initial_carry=initial, seq_lengths=np.array([0, 1, 2, 3]))
    np.testing.assert_array_equal(carry[0], initial[0])
    assert not outputs[0].any()


def test_variance_is_accurate():
    y, _ = xnn.BatchNorm(False).init_with_output(KEY, jnp.array([[10000.0], [10001], [10002]]))
    np.testing.assert_allclose(y.ravel(), [-1.2247, 0, 1.2247], atol=1e-4)


def test_a_fully_masked_batch_keeps_the_running_statistics():
    norm = xnn.BatchNorm(False)
    variables = cases.disturbed(norm.init(KEY, X))
    y, updated = norm.apply(variables, X, mask=np.zeros(SHAPE, bool), mutable="batch_stats")
    assert np.isfinite(y).all()
    assert_same(updated["batch_stats"], variables["batch_stats"], 0)


def test_a_traced_epsilon_is_left_to_flax():
    variables = nn.BatchNorm(True).init(KEY, X)

    def normalized(library, epsilon):
        return library.BatchNorm(True, epsilon=epsilon).apply(variables, X)

    assert_same(run(functools.partial(normalized, xnn), 0.5)[0], normalized(nn, 0.5))
    assert "epsilon is traced" in str(jx.explain(normalized, xnn, jnp.float32(0.5)))


def test_weight_gradients_are_not_rounded():
    dense = xnn.Dense(HIDDEN, dtype=BF16)
    gradient = jax.grad(lambda variables: dense.apply(variables, X).sum())(dense.init(KEY, X))["params"]["kernel"]
    expected = np.asarray(X.astype(BF16), np.float32).sum((0, 1))
    assert_same(gradient, np.tile(expected[:, None], HIDDEN))


def test_fields_keep_their_positions():
    for layer in CASES:
        ours, stock = ([field.name for field in dataclasses.fields(getattr(one, layer))] for one in (xnn, nn))
        assert [name for name in ours if name != "activation"] == stock


@pytest.mark.parametrize("library", [nn, xnn])
@pytest.mark.parametrize("precision", ["hihgest", ("high", "hihgest")])
def test_a_misspelt_precision_is_refused(library, precision):
    with pytest.raises(ValueError, match="hihgest"):
        library.Dense(HIDDEN, precision=precision).init(KEY, X)


@pytest.mark.parametrize("layer, first", [("Dense", HIDDEN), ("BatchNorm", False)])
def test_an_initializer_that_ignores_param_dtype_decides_the_output_type(layer, first):
    def pretrained(key, shape, dtype):
        return scrambled(key, shape, jnp.float32)

    ours, stock = (getattr(one, layer)(first, param_dtype=BF16, bias_init=pretrained) for one in (xnn, nn))
    assert_same(ours.init_with_output(KEY, X.astype(BF16)), stock.init_with_output(KEY, X.astype(BF16)))
