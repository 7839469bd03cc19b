"""Each nnx layer against Flax's own: every argument, every fallback, and the additions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import flax_cases as cases
from support import normal
from support.flax_cases import (
    BF16,
    HIDDEN,
    INPUTS,
    LENGTHS,
    RESETS,
    ROWS,
    SHAPE,
    STEPS,
    Case,
    X,
    assert_same,
    run,
    scrambled,
)

from jax_xsmm import nnx as xnnx

pytestmark = pytest.mark.filterwarnings("ignore:carry_init is provided", "ignore:keep_rngs argument")


class DoubledCell(nnx.GRUCell):
    def __call__(self, carry, inputs):
        return super().__call__(carry, 2 * inputs)


class RenamedCell(nnx.GRUCell):
    """It keeps Flax's step."""


class BiasedCell(nnx.GRUCell):
    def __init__(self, in_features, hidden_features, *, rngs, **kwargs):
        super().__init__(in_features, hidden_features, rngs=rngs, **kwargs)
        self.dense_h = nnx.Linear(hidden_features, 3 * hidden_features, bias_init=scrambled, rngs=rngs)


class PerStep(nnx.Variable):
    pass


class ScheduledCell(nnx.GRUCell):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.schedule = PerStep(jnp.ones(STEPS))


def doubling_promotion(arrays, dtype):
    return [None if array is None else 2 * array for array in arrays]


def metadata(*names):
    return {f"{name}_metadata": {"label": name} for name in names}


# A seed under "rngs" stands for fresh `nnx.Rngs`, as the two layers that are compared must not share them.
RANDOM_CARRY = {"carry_init": scrambled}
CASES = {
    "Linear": cases.DENSE
    | {
        "metadata": Case(metadata("kernel", "bias")),
        "wider product": Case({"dtype": BF16, "preferred_element_type": jnp.float32}),
        "no out_sharding": Case(call={"out_sharding": None}),
        "promote_dtype": Case({"promote_dtype": doubling_promotion}, reason="promote_dtype is custom"),
    },
    "BatchNorm": cases.BATCH_NORM
    | {
        "metadata": Case(metadata("scale", "bias")),
        "two axes": Case({"axis": (1, 2), "use_running_average": True}, shape=(ROWS, 2, 3), reason="several axes"),
        "promote_dtype": Case({"promote_dtype": doubling_promotion}, reason="promote_dtype is custom"),
    },
    "RNN": cases.RNN
    | {
        "rngs": Case({"rngs": 3}, cell_init=RANDOM_CARRY | metadata("kernel", "recurrent_kernel", "bias")),
        "rngs of the call": Case(call={"rngs": 4}, cell_init=RANDOM_CARRY),
        "rngs of the cell": Case({"rngs": False}, cell_init=RANDOM_CARRY | {"keep_rngs": True}),
        "broadcast": Case({"state_axes": {nnx.Param: None}, "broadcast_rngs": "dropout"}),
        "subclass": Case(cell=RenamedCell),
        "overridden step": Case(cell=DoubledCell, reason="step of DoubledCell"),
        "replaced layer": Case(cell=BiasedCell, reason="inside its cell"),
        "promote_dtype": Case(cell_init={"promote_dtype": doubling_promotion}, reason="inside its cell"),
        "state per step": Case(
            {"state_axes": nnx.StateAxes({PerStep: 0, ...: None})}, cell=ScheduledCell, reason="changes with time"
        ),
        "float64 with rngs": Case(
            call={"rngs": 4}, cell_init=RANDOM_CARRY | {"param_dtype": jnp.float64}, reason="no float64"
        ),
    },
    "Bidirectional": cases.BIDIRECTIONAL
    | {
        "rngs": Case({"rngs": 3}, cell_init=RANDOM_CARRY),
        "rngs of the call": Case(call={"rngs": 4}, cell_init=RANDOM_CARRY),
    },
}
KERNELS = {"Linear": "dense_forward", "BatchNorm": "batch_normalize"}


def seeded(arguments):
    return arguments | ({"rngs": nnx.Rngs(arguments["rngs"])} if arguments.get("rngs") else {})


def build(library, layer, case):
    rngs, init = nnx.Rngs(0), seeded(case.init)

    def cell():
        kind = getattr(nnx, case.cell) if isinstance(case.cell, str) else case.cell
        return kind(INPUTS, HIDDEN, rngs=rngs, **case.cell_arguments)

    if layer == "Linear":
        return library.Linear(INPUTS, HIDDEN, rngs=rngs, **init)
    if layer == "BatchNorm":
        return library.BatchNorm(INPUTS, rngs=rngs, **init)
    if layer == "RNN":
        return library.RNN(cell(), **init)
    return library.Bidirectional(nnx.RNN(cell()), library.RNN(cell()), **init)


def call(module, *args, **arguments):
    return run(lambda module, *args: nnx.clone(module)(*args, **arguments), module, *args)


@pytest.mark.parametrize(("layer", "case"), cases.each(**CASES))
@pytest.mark.sampled(10)
def test_matches_flax(layer, case):
    with cases.needs_x64(case):
        ours, stock = (build(library, layer, case) for library in (xnnx, nnx))
        assert_same(nnx.state(ours), nnx.state(stock), 0)
        parameters, rest = cases.disturbed(nnx.state(stock, nnx.Param, ...))

        def apply(module, parameters, x, **arguments):
            module, arguments = nnx.merge(nnx.graphdef(module), parameters, rest, copy=True), seeded(arguments)
            outputs = module(x, **arguments)
            return outputs, (nnx.state(module, nnx.Not(nnx.Param)), nnx.state(arguments.get("rngs", nnx.Rngs())))

        functions = (functools.partial(apply, module) for module in (ours, stock))
        cases.compare(case, *functions, parameters, KERNELS.get(layer, "recurrent_forward"))


@pytest.mark.parametrize("layer", CASES)
def test_every_argument_of_flax_has_a_case(layer):
    stock = getattr(nnx, layer)
    always = {"in_features", "out_features", "num_features", "cell", "forward_rnn", "backward_rnn", "rngs"}
    assert cases.arguments(stock.__init__) - always == cases.covered(CASES[layer], "init") - always
    assert cases.arguments(stock.__call__) == cases.covered(CASES[layer], "call")


@pytest.mark.parametrize("cell", cases.CELLS)
def test_every_argument_of_a_cell_has_a_case(cell):
    always = {"in_features", "hidden_features", "rngs"}
    assert cases.arguments(getattr(nnx, cell).__init__) - always <= cases.covered(CASES["RNN"], "cell_init")


def test_out_sharding_is_left_to_flax():
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Explicit,))):
        ours, stock = (build(library, "Linear", Case()) for library in (xnnx, nnx))
        actual, kernels = call(ours, X, out_sharding=jax.P("rows"))
        expected = stock(X, out_sharding=jax.P("rows"))
    assert_same(actual, expected)
    assert actual.sharding.is_equivalent_to(expected.sharding, 3) and not kernels


@pytest.mark.sampled(2)
@pytest.mark.parametrize("activation", ["gelu", nnx.relu, jnp.sin])
@pytest.mark.parametrize("falls_back", [False, True])
def test_activation_and_residual(activation, falls_back):
    function = getattr(nnx, activation) if isinstance(activation, str) else activation
    options = {"bias_init": scrambled} | ({"promote_dtype": doubling_promotion} if falls_back else {})

    def stock(x, residual):
        linear, norm = (build(nnx, layer, Case(options)) for layer in KERNELS)
        return (function(linear(x)), function(norm(x) + residual)), ()

    def ours(x, residual):
        linear, norm = (build(xnnx, layer, Case(options | {"activation": activation})) for layer in KERNELS)
        return (linear(x), norm(x, residual=residual)), ()

    actual, kernels = run(cases.with_gradients(ours), X, normal(1, *SHAPE))
    assert_same(actual, run(cases.with_gradients(stock), X, normal(1, *SHAPE))[0])
    assert not kernels if falls_back else set(KERNELS.values()) <= set(kernels)


@pytest.mark.parametrize("layer", KERNELS)
def test_an_unknown_activation_is_rejected_at_once(layer):
    with pytest.raises(ValueError, match="activation"):
        build(xnnx, layer, Case({"activation": "rleu"}))


@pytest.mark.parametrize("reverse", [False, True])
def test_resets_separate_episodes_on_any_cell(reverse):
    expected = cases.episode_by_episode(build(nnx, "RNN", Case()), X, RESETS, LENGTHS, reverse)
    case = Case(call={"seq_lengths": LENGTHS, "reverse": reverse, "keep_order": True, "return_carry": True})
    native, kernels = call(build(xnnx, "RNN", Case()), X, resets=RESETS, **case.call)
    assert kernels == ["recurrent_forward"]
    assert_same(native[1], expected)
    module = build(xnnx, "RNN", Case(cell=DoubledCell))
    assert_same(case.without_padding(module(X / 2, resets=RESETS, **case.call)), native)
    assert type(module.cell) is DoubledCell


@pytest.mark.parametrize("cell", [nnx.GRUCell, DoubledCell])
def test_bidirectional_resets(cell):
    ours, stock = (build(library, "Bidirectional", Case(cell=cell)) for library in (xnnx, nnx))
    actual, kernels = call(ours, X, resets=np.broadcast_to(np.arange(STEPS) == 2, (ROWS, STEPS)))
    assert_same(actual, jnp.concatenate([stock(X[:, :2]), stock(X[:, 2:])], axis=1))
    assert kernels.count("recurrent_forward") == (2 if cell is nnx.GRUCell else 0)


def test_a_fully_masked_batch_keeps_the_running_statistics():
    norm = build(xnnx, "BatchNorm", Case())
    assert np.isfinite(norm(X, mask=np.zeros(SHAPE, bool))).all()
    assert_same((norm.mean[...], norm.var[...]), (jnp.zeros(INPUTS), jnp.ones(INPUTS)), 0)


def test_errors_are_those_of_flax():
    with pytest.raises(ValueError, match="use_running_average"):
        build(xnnx, "BatchNorm", Case({"use_running_average": None}))(X)
    with pytest.raises(TypeError, match="lengths"):
        build(xnnx, "RNN", Case())(X, lengths=LENGTHS)
    with pytest.raises(ValueError, match="hihgest"):
        build(xnnx, "Linear", Case({"precision": "hihgest"}))(X)
