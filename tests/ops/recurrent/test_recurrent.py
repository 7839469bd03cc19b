"""Every recurrent cell against the float64 oracle: types, sizes, extreme values and bad input."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ops.recurrent import oracle as recurrent_oracle
from ops.recurrent.cases import (
    CELLS,
    GATES,
    MAIN_CELLS,
    Case,
    check,
    inference,
    solved,
    training,
    types_of,
    with_gradients,
)
from support import assert_close, normal, targets, wide

import jax_xsmm as jx

RAGGED = {"lengths": True, "resets": True}


@pytest.mark.no_kernel
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("cell", CELLS)
def test_the_oracle_agrees_with_finite_differences(cell, reverse):
    case = Case(cell, **RAGGED, reverse=reverse, time_major=reverse)
    arrays, masks, cotangents = case.arguments()
    arrays, directions, cotangents = wide((arrays, case.arrays(seed=1), cotangents))
    oracle = functools.partial(recurrent_oracle.layer, case.kind, **masks, **case.options)

    def dot(left, right):
        return sum(np.nansum(a * b) for a, b in zip(jax.tree.leaves(left), jax.tree.leaves(right)))

    def loss(name, distance):
        moved = jax.tree.map(lambda array, direction: array + distance * direction, arrays[name], directions[name])
        return dot(oracle(arrays | {name: moved})[0], cotangents)

    for name, gradient in oracle(arrays)[1](cotangents).items():
        slope = (loss(name, 1e-6) - loss(name, -1e-6)) / 2e-6
        assert dot(gradient, directions[name]) == pytest.approx(slope, rel=1e-6), name


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    "case",
    [
        Case("lstm_cells", **RAGGED, reverse=True),
        Case("gru", "bfloat16", **RAGGED, time_major=True),
        Case("gru_reset_before", "mixed", **RAGGED, reverse=True, time_major=True),
        Case("rnn_relu", **RAGGED, omitted=("bias", "initial_state")),
        Case("gru", "bfloat16", batch=(1,), steps=1000),  # Weight gradients must not be summed in bfloat16.
    ],
    ids=str,
)
def test_the_reference_agrees_with_the_oracle(case):
    arguments, expected = solved(case)
    results, gradients = jax.jit(with_gradients(functools.partial(case.call, module=jx.reference)))(*arguments)
    case.assert_values(results, expected[0])
    case.assert_gradients(gradients, expected[1])


@pytest.mark.no_kernel
@pytest.mark.parametrize("kind", GATES)
def test_the_reference_has_the_same_signature(kind):
    def parameters(module):
        return [(p.name, p.kind, p.default) for p in inspect.signature(getattr(module, kind)).parameters.values()]

    assert parameters(jx) == parameters(jx.reference)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "mixed"])
@pytest.mark.parametrize("cell", CELLS)
def test_values_and_gradients(backend, cell, precision):
    check(Case(cell, precision))


@pytest.mark.parametrize(
    "case",
    [
        *(Case(cell, omitted=("bias", "recurrent_bias", "initial_state")) for cell in MAIN_CELLS),
        Case("gru", omitted=("bias",)),
        Case("gru", omitted=("recurrent_bias",)),
        Case("gru_reset_before", omitted=("bias",)),
        Case("lstm", "bfloat16", omitted=("initial_state",)),
        Case("gru", "bfloat16", omitted=("initial_state",)),
    ],
    ids=str,
)
def test_optional_arguments(backend, case):
    check(case)


@pytest.mark.parametrize(
    "case",
    [
        # Around the vector widths.
        *(Case(cell, hidden=1, inputs=1) for cell in MAIN_CELLS),
        *(Case(cell, "bfloat16", hidden=17, inputs=33, batch=(1,)) for cell in MAIN_CELLS),
        *(Case(cell, hidden=33, batch=(70,), steps=2, **RAGGED) for cell in MAIN_CELLS),
        Case("lstm", "bfloat16", hidden=1, inputs=1),
        Case("lstm", hidden=64, inputs=32, batch=(16,)),
        Case("gru", "bfloat16", hidden=64, inputs=64, batch=(32,)),
        # Enough rows for threads to share them.
        Case("lstm_cells", hidden=100, inputs=65, batch=(70,), steps=9, **RAGGED),
        Case("gru", "mixed", hidden=100, inputs=65, batch=(70,), steps=9, **RAGGED, reverse=True, time_major=True),
        Case("gru_reset_before", hidden=300, batch=(70,), steps=3, lengths=True),
        Case("rnn", "bfloat16", hidden=300, inputs=300, batch=(70,), steps=4, time_major=True),
        Case("lstm", "bfloat16", hidden=520, batch=(70,), steps=2, resets=True),
        # Few rows and large weights, for threads to share the hidden units.
        *(Case(cell, hidden=520, inputs=130, batch=(3,), **RAGGED, reverse=True) for cell in MAIN_CELLS),
        *(Case(cell, "mixed", hidden=300, inputs=520, batch=(1,), steps=12) for cell in MAIN_CELLS),
        # One step, as when sampling.
        *(Case(cell, hidden=100, batch=(1,), steps=1) for cell in MAIN_CELLS),
        Case("gru_reset_before", "bfloat16", hidden=33, batch=(70,), steps=1, **RAGGED),
        Case("lstm", "mixed", hidden=520, inputs=33, batch=(2,), steps=1),
        # Many chunks of time.
        Case("lstm", hidden=100, batch=(9,), steps=400, **RAGGED, reverse=True),
        Case("gru", hidden=100, batch=(9,), steps=333, lengths=True, time_major=True),
        Case("gru_reset_before", "mixed", hidden=33, batch=(9,), steps=500, **RAGGED),
        Case("rnn", hidden=17, batch=(70,), steps=300, **RAGGED, reverse=True),
        Case("lstm_cells", "bfloat16", hidden=300, batch=(1,), steps=300),
        # No batch axis, and several.
        Case("lstm", batch=(), **RAGGED),
        Case("gru", batch=(), **RAGGED, time_major=True),
        Case("lstm_cells", batch=(2, 3), **RAGGED, time_major=True),
        Case("rnn", batch=(2, 1, 3), **RAGGED, reverse=True),
    ],
    ids=str,
)
@pytest.mark.sampled(4)
def test_sizes(backend, case):
    check(case)


@functools.cache
def both_passes(case):
    return jax.jit(with_gradients(case.call))


@pytest.mark.parametrize(
    "case",
    [
        *(Case(cell, steps=0) for cell in MAIN_CELLS),
        Case("lstm_cells", "bfloat16", steps=0, **RAGGED, reverse=True, time_major=True),
        Case("lstm", steps=0, omitted=("initial_state",)),
        Case("lstm", batch=(0,), **RAGGED),
        Case("gru", "bfloat16", batch=(2, 0)),
        Case("lstm", inputs=0),
        Case("gru_reset_before", "bfloat16", inputs=0, **RAGGED),
        Case("lstm", hidden=0),
        Case("gru", hidden=0, **RAGGED),
    ],
    ids=str,
)
def test_empty_axes(backend, case):
    arguments, expected = solved(case)
    results, gradients = both_passes(case)(*arguments)
    case.assert_values(results, expected[0])
    case.assert_gradients(gradients, expected[1])
    if case.steps == 0:
        assert_close(results[1], expected[0][1], 0)


@pytest.mark.parametrize("precision", ["bfloat16_x", "bfloat16_weights"])
@pytest.mark.parametrize("cell", ["lstm", "gru_reset_before"])
def test_one_float32_operand_makes_the_call_float32(backend, cell, precision):
    check(Case(cell, precision))


@pytest.mark.parametrize("cell", MAIN_CELLS)
def test_bfloat16_rounds_the_operands_of_products_and_nothing_else(backend, cell):
    case = Case(cell, "mixed", steps=1)
    _, state = inference(case)(case.arrays(), {})
    assert_close(state, case.oracle(case.arrays(), {})[0][1], 1e-5)


@pytest.mark.parametrize("cell", MAIN_CELLS)
def test_float32_weights_get_unrounded_gradients(backend, cell):
    case = Case(cell, "mixed")
    _, gradients = training(case)(*case.arguments())
    for name in ("kernel", "recurrent_kernel", "bias"):
        gradient = np.asarray(gradients[name])
        assert np.mean(gradient != gradient.astype(jnp.bfloat16)) > 0.9, name


@pytest.mark.parametrize(
    ("case", "out_dtype"),
    [
        (Case("lstm_cells", "bfloat16"), jnp.float32),
        (Case("gru", "mixed"), jnp.float32),
        (Case("lstm_cells"), jnp.bfloat16),
        (Case("rnn"), jnp.bfloat16),
    ],
    ids=str,
)
def test_out_dtype_changes_only_the_rounding_of_the_outputs(backend, case, out_dtype):
    arrays, masks, (d_outputs, d_state) = case.arguments()
    cotangents = jax.tree.map(lambda array: array.astype(out_dtype), d_outputs), d_state
    results, gradients = with_gradients(functools.partial(case.call, out_dtype=out_dtype))(arrays, masks, cotangents)
    expected_results, expected_gradients = case.expected(arrays, masks, cotangents)
    assert types_of((results, gradients)) == types_of((cotangents, arrays))
    case.assert_values(results, expected_results)
    case.assert_gradients(gradients, expected_gradients)
    if out_dtype == jnp.float32:
        assert all(np.mean(each != each.astype(jnp.bfloat16)) > 0.9 for each in jax.tree.leaves(results[0]))


def test_each_state_and_bias_keeps_its_own_type(backend):
    case = Case("lstm")
    arrays, masks, (d_outputs, (dc, dh)) = case.arguments()
    c, h = arrays["initial_state"]
    arrays |= {"initial_state": (c, h.astype(jnp.bfloat16)), "bias": arrays["bias"].astype(jnp.float16)}
    cotangents = d_outputs, (dc, dh.astype(jnp.bfloat16))
    results, gradients = both_passes(case)(arrays, masks, cotangents)
    expected_results, expected_gradients = case.expected(arrays, masks, cotangents)
    assert types_of((results, gradients)) == types_of((cotangents, arrays))
    case.assert_values(results, expected_results)
    assert_close(gradients.pop("bias"), expected_gradients.pop("bias"), 2**-10)
    case.assert_gradients(gradients, expected_gradients)


@pytest.mark.no_kernel
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float16, 4e-3)])
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_other_types_run_the_reference(cell, dtype, tolerance):
    case = Case(cell, **RAGGED)
    arrays, masks, cotangents = case.arguments()
    arrays, cotangents = jax.tree.map(lambda array: np.asarray(array, dtype), (arrays, cotangents))
    expected, pullback = recurrent_oracle.layer(case.kind, wide(arrays), **masks, compute=dtype)
    with jax.enable_x64():
        program = jax.jit(with_gradients(case.call)).lower(arrays, masks, cotangents).compile()
        actual = program(arrays, masks, cotangents)
    assert not targets(program)
    assert types_of(actual) == types_of((cotangents, arrays))
    assert_close(actual, (expected, pullback(wide(cotangents))), tolerance)


@pytest.mark.parametrize("name", ["relu", "sigmoid", "tanh"])
def test_an_activation_may_be_the_function_itself(name):
    arrays = Case("rnn").arrays()
    expected, _ = recurrent_oracle.layer("rnn", wide(arrays), activation=name)
    assert_close(jx.rnn(**arrays, activation=getattr(jax.nn, name)), expected, 1e-5)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("cell", [*MAIN_CELLS, "rnn_sigmoid"])
class TestSaturation:
    def test_huge_and_infinite_biases(self, backend, cell, precision):
        case = Case(cell, precision)
        arrays, masks, cotangents = case.arguments()
        extremes = np.random.default_rng(0).choice([1e4, -1e4, np.inf, -np.inf, 0, 0], arrays["bias"].shape)
        check(case, (arrays | {"bias": jnp.asarray(extremes, arrays["bias"].dtype)}, masks, cotangents))

    def test_infinite_inputs(self, backend, cell, precision):
        case = Case(cell, precision)
        arrays = case.arrays()
        x = np.array(arrays["x"])
        x[:, 2, 0] = 1e4, -1e4, np.inf, -np.inf, 1e30
        results = inference(case)(arrays | {"x": x}, {})
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(wide(results)))
        case.assert_values(results, case.oracle(arrays | {"x": x}, {})[0])


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_relu_passes_nan_and_has_no_slope_at_nan_or_zero(backend, precision):
    case = Case("rnn_relu", precision)
    arrays, masks, cotangents = case.arguments()
    arrays = jax.tree.map(np.array, arrays)
    arrays["x"][0], arrays["x"][1], arrays["initial_state"][1], arrays["bias"][:] = np.nan, 0, 0, 0
    (outputs, _), gradients = wide(training(case)(arrays, masks, cotangents))
    assert np.isnan(outputs[0]).all() and not outputs[1].any() and np.isfinite(outputs[2:]).all()
    assert not gradients["x"][:2].any() and not gradients["initial_state"][:2].any()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("cell", MAIN_CELLS)
def test_rows_of_nan_do_not_reach_their_neighbours(backend, cell, precision):
    case = Case(cell, precision)
    arguments = case.arguments()

    def only_row_two(array):
        return np.where((np.arange(5) == 2).reshape(5, *[1] * (array.ndim - 1)), array, np.array(np.nan, array.dtype))

    def row_two(arguments):
        results, gradients = wide(training(case)(*arguments))
        return jax.tree.map(lambda array: array[2], (results, gradients["x"], gradients["initial_state"]))

    arrays, masks, cotangents = arguments
    data = jax.tree.map(only_row_two, {name: arrays[name] for name in ("x", "initial_state")})
    assert_close(row_two((arrays | data, masks, jax.tree.map(only_row_two, cotangents))), row_two(arguments), 0)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


BAD_ARGUMENTS = [
    ("lstm", {"x": zeros(7)}, ValueError, r"^x .*\[\.\.\., T, C\].*\(7,\)"),
    ("lstm", {"x": "text"}, TypeError, r"^x "),
    ("lstm", {"x": zeros(5, 6, 8)}, ValueError, r"^kernel .*\(8, 76\).*\(7, 76\)"),
    ("lstm", {"kernel": zeros(7, 57)}, ValueError, r"^kernel .*\(7, 76\).*\(7, 57\)"),
    ("gru", {"kernel": zeros(7, 3, 19)}, ValueError, r"^kernel .*\(7, 3, 19\)"),
    ("gru", {"kernel": None}, ValueError, r"^x .*57.*kernel is None.*\(5, 6, 7\)"),
    ("gru", {"recurrent_kernel": None}, TypeError, r"^recurrent_kernel "),
    ("lstm", {"recurrent_kernel": zeros(76, 19)}, ValueError, r"^recurrent_kernel .*4\*H.*\(76, 19\)"),
    ("gru", {"recurrent_kernel": zeros(19, 76)}, ValueError, r"^recurrent_kernel .*3\*H.*\(19, 76\)"),
    ("rnn", {"recurrent_kernel": zeros(19)}, ValueError, r"^recurrent_kernel .*\(19,\)"),
    ("lstm", {"bias": zeros(19)}, ValueError, r"^bias .*\(76,\).*\(19,\)"),
    ("gru", {"bias": zeros(2, 57)}, ValueError, r"^bias .*\(57,\).*\(2, 57\)"),
    ("gru", {"recurrent_bias": zeros(19)}, ValueError, r"^recurrent_bias .*\(57,\).*\(19,\)"),
    ("rnn", {"bias": zeros(19, dtype=np.complex64)}, TypeError, r"^bias .*complex"),
    ("lstm", {"initial_state": zeros(5, 19)}, TypeError, r"^initial_state .*\(c, h\)"),
    ("lstm", {"initial_state": (zeros(5, 19),) * 3}, TypeError, r"^initial_state .*\(c, h\)"),
    ("lstm", {"initial_state": (zeros(5, 19), zeros(19))}, ValueError, r"^initial_state .*\(5, 19\).*\(19,\)"),
    ("gru", {"initial_state": (zeros(5, 19),) * 2}, ValueError, r"^initial_state .*\(5, 19\)"),
    ("gru", {"time_major": True}, ValueError, r"^initial_state .*\(6, 19\).*\(5, 19\)"),
    ("rnn", {"initial_state": zeros(5, 19, dtype=np.int32)}, TypeError, r"^initial_state .*int32"),
    ("lstm", {"lengths": zeros(6, dtype=np.int32)}, ValueError, r"^lengths .*\(5,\).*\(6,\)"),
    ("gru", {"lengths": 3}, ValueError, r"^lengths .*\(5,\).*\(\)"),
    ("gru", {"lengths": np.full(5, 1.5)}, ValueError, r"^lengths .*whole numbers.*1\.5"),
    ("rnn", {"lengths": zeros(5, dtype=bool)}, TypeError, r"^lengths .*integers.*bool"),
    ("lstm", {"resets": zeros(6, 5, dtype=bool)}, ValueError, r"^resets .*\(5, 6\).*\(6, 5\)"),
    ("gru", {"resets": zeros(5, dtype=bool)}, ValueError, r"^resets .*\(5, 6\).*\(5,\)"),
    ("gru", {"resets": zeros(5, 6, dtype=np.complex64)}, TypeError, r"^resets .*booleans.*complex64"),
    ("rnn", {"activation": "softmax"}, ValueError, r"^activation .*relu.*softmax"),
    ("rnn", {"activation": jnp.sin}, ValueError, r"^activation "),
    ("lstm", {"forget_bias": "one"}, TypeError, r"^forget_bias "),
    ("lstm", {"dtype": jnp.int8}, TypeError, r"^dtype .*int8"),
    ("gru", {"dtype": "float33"}, TypeError, r"^dtype .*float33"),
    ("rnn", {"out_dtype": jnp.int32}, TypeError, r"^out_dtype .*int32"),
]


@pytest.mark.no_kernel
@pytest.mark.parametrize("module", [jx, jx.reference], ids=["native", "reference"])
@pytest.mark.parametrize(("kind", "bad", "error", "message"), BAD_ARGUMENTS)
def test_bad_arguments_raise_while_tracing(module, kind, bad, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda arrays: getattr(module, kind)(**arrays | bad), Case(kind).arrays())


@pytest.mark.no_kernel
def test_a_packed_kernel_of_the_wrong_shape_raises():
    with pytest.raises(ValueError, match=r"^kernel .*\(7, 76\).*\(8, 76\)"):
        jx.lstm(**Case().arrays() | {"kernel": jx.pack(normal(0, 8, 76), gates=4)})


@pytest.mark.no_kernel
def test_a_traced_forget_bias_raises():
    with pytest.raises(TypeError, match=r"^forget_bias "):
        jax.eval_shape(lambda value: jx.lstm(**Case().arrays(), forget_bias=value), 1.0)
