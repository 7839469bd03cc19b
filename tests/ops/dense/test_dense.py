"""`jx.dense` against float64: values, gradients, types, shapes, `vmap` and bad input."""

import functools
import math
import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from ops.dense.oracle import BF16, F32, NAMES, oracle, small_integers, with_gradients
from support import assert_close, exempt_if, normal, on_mesh, run_native, seeded, targets, wide

import jax_xsmm as jx

# The types of x, kernel and bias, then dtype and out_dtype.
TYPES = {
    "float32": (F32, F32, F32, None, None),
    "bfloat16": (BF16, BF16, BF16, None, None),
    "float32_weights": (BF16, F32, F32, BF16, None),
    "float32_result": (BF16, BF16, F32, None, F32),
    "rounded_operands": (F32, F32, F32, BF16, F32),
    "promoted_x": (BF16, F32, BF16, None, None),
    "promoted_kernel": (F32, BF16, "float16", None, None),
    "widened_operands": (BF16, BF16, F32, F32, None),
    "rounded_result": (F32, F32, F32, None, BF16),
}

# x's shape and the number of outputs. Each axis in turn is 1, a partial tile, and longer than a cache block.
SHAPES = [
    *[((1, 1), 1), ((1, 1030), 257), ((257, 1030), 1), ((100, 1), 65), ((2, 5), 7), ((5, 2), 15), ((7, 15), 17)],
    *[((15, 17), 33), ((17, 33), 2), ((33, 65), 100), ((65, 100), 5), ((48, 64), 128), ((2, 257), 1030)],
    *[((1030, 7), 257), ((257, 1030), 1030), ((4099, 65), 33), ((7, 4099), 17), ((15, 33), 4099)],
    *[((33,), 17), ((2, 5, 33), 17), ((2, 1, 3, 7, 5), 65)],
    *[((0, 5), 7), ((5, 0), 7), ((5, 7), 0), ((0, 0), 0), ((3, 0, 5), 7)],
]

half_normal = functools.partial(normal, scale=0.5)
tenth_normal = functools.partial(normal, scale=0.1)


def types_of(tree):
    return jax.tree.map(lambda array: array.dtype, tree)


@functools.cache
def case(draw, shape, outputs, types, activation, has_bias=True, dense=jx.dense):
    """A compiled layer with its arguments, and the float64 results for the operands as the layer rounds them."""
    x_type, kernel_type, bias_type, dtype, out_dtype = TYPES[types]
    compute = dtype or jnp.promote_types(x_type, kernel_type)
    x, kernel = draw(0, *shape, dtype=x_type), draw(1, shape[-1], outputs, dtype=kernel_type)
    bias = draw(2, outputs, dtype=bias_type) if has_bias else None
    cotangent = draw(3, *shape[:-1], outputs, dtype=out_dtype or compute)
    layer = functools.partial(dense, activation=activation, dtype=dtype, out_dtype=out_dtype)
    arguments = (x, kernel, bias), cotangent
    expected = oracle(np.asarray(x).astype(compute), np.asarray(kernel).astype(compute), bias, cotangent, activation)
    return with_gradients(layer).lower(*arguments).compile(), arguments, expected


def assert_exact(*specification):
    compiled, (operands, cotangent), expected = case(small_integers, *specification)
    assert targets(compiled) or not (operands[0].size and cotangent.size)
    actual, types = compiled(operands, cotangent), types_of((cotangent, operands))
    assert types_of(actual) == types
    assert_close(actual, jax.tree.map(lambda exact, dtype: np.asarray(exact).astype(dtype), expected, types), 0)


def assert_accurate(types, activation, dense):
    compiled, (operands, cotangent), (y, gradients) = case(half_normal, (37, 33), 67, types, activation, True, dense)
    actual_y, actual_gradients = compiled(operands, cotangent)
    assert types_of((actual_y, actual_gradients)) == types_of((cotangent, operands))
    assert bool(targets(compiled)) == (dense is jx.dense)
    assert_close(actual_y, y, 2e-6 if cotangent.dtype == F32 else 2**-8)
    # In bfloat16, the cotangent is rounded after the activation's derivative, and the gradient once more.
    assert_close(actual_gradients, gradients, 5e-6 if types == "float32" else 2**-7)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("types", ["float32", "bfloat16", "float32_weights"])
@pytest.mark.parametrize(
    ("shape", "outputs"), exempt_if(lambda shape, outputs: 0 in (*shape, outputs), SHAPES), ids=str
)
def test_every_shape_is_exact(backend, shape, outputs, types):
    assert_exact(shape, outputs, types, "relu")


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("types", TYPES)
def test_every_type_is_rounded_once(backend, types, has_bias):
    assert_exact((100, 1030), 65, types, None, has_bias)


@seeded(examples=30)
@hypothesis.given(
    batch=st.lists(st.integers(0, 20), max_size=2),
    inputs=st.integers(0, 300),
    outputs=st.integers(0, 150),
    types=st.sampled_from(list(TYPES)),
    activation=st.sampled_from([None, "relu"]),
    has_bias=st.booleans(),
)
def test_any_layer_is_exact(backend, batch, inputs, outputs, types, activation, has_bias):
    assert_exact((*batch, inputs), outputs, types, activation, has_bias)


ACCURACY_CASES = [
    *[(types, name) for types in ("float32", "bfloat16") for name in (None, *NAMES)],
    *[(types, "gelu") for types in list(TYPES)[2:]],
]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("types", "activation"), ACCURACY_CASES)
def test_values_and_gradients(backend, types, activation):
    assert_accurate(types, activation, jx.dense)


@pytest.mark.no_kernel
@pytest.mark.parametrize(("types", "activation"), ACCURACY_CASES[::2])
def test_values_and_gradients_of_the_reference(types, activation):
    assert_accurate(types, activation, jx.reference.dense)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("activation", NAMES[1:])
def test_the_activation_follows_the_whole_of_a_long_sum(backend, activation):
    compiled, arguments, expected = case(tenth_normal, (100, 4099), 257, "float32", activation)
    assert_close(compiled(*arguments), expected, 1e-5)


def test_operands_round_to_nearest_even(backend):
    values = np.array([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -1 - 2**-8, np.inf, 3.4e38, np.nan], F32)
    values[-1] = np.uint32(0x7F800001).view(F32)  # A NaN that a plain shift would turn into infinity.
    expected = [1, 1 + 2**-6, 1 + 2**-7, -1, np.inf, np.inf, np.nan]
    one = np.ones((1, 1), F32)
    for x, kernel in (values[:, None], one), (one, values[None]):
        np.testing.assert_array_equal(wide(jx.dense(x, kernel, dtype=BF16, out_dtype=F32)).ravel(), expected)
        np.testing.assert_array_equal(wide(jx.dense(x, kernel, out_dtype=BF16)).ravel(), expected)


def test_the_bias_is_added_in_float32(backend):
    y = jx.dense(np.full((1, 1), -256, BF16), np.ones((1, 1), BF16), np.array([256.5], F32))
    assert y.dtype == BF16 and y.item() == 0.5


@pytest.mark.parametrize("types", ["float32", "bfloat16", "float32_weights"])
@pytest.mark.parametrize("rows", [3, 50])
def test_nan_stays_in_its_row_and_column(backend, rows, types):
    compiled, ((x, kernel, bias), cotangent), _ = case(small_integers, (rows, 33), 17, types, None)
    lone_row, poisoned_cotangent = np.full_like(x, np.nan), np.full_like(cotangent, np.nan)
    lone_row[1], poisoned_cotangent[1] = 1, 1
    y, (dx, _, _) = wide(compiled((lone_row, kernel, bias), poisoned_cotangent))
    np.testing.assert_array_equal(y[1], wide(kernel).sum(0) + wide(bias))
    np.testing.assert_array_equal(dx[1], wide(kernel).sum(1))
    assert np.isnan(np.delete(y, 1, axis=0)).all()

    lone_column = np.full_like(kernel, np.nan)
    lone_column[:, 16] = 1
    y, _ = wide(compiled((x, lone_column, bias), cotangent))
    np.testing.assert_array_equal(y[:, 16], wide(x).sum(1) + wide(bias)[16])


@pytest.mark.no_kernel
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2**-11), ("float64", 1e-14), ("complex64", 1e-6)])
def test_other_types_run_in_plain_jax(dtype, tolerance):
    rng, unit = np.random.default_rng(0), 1 + 2j if dtype == "complex64" else 1
    x, kernel, bias = ((unit * rng.standard_normal(shape)).astype(dtype) for shape in [(5, 33), (33, 7), 7])
    with jax.enable_x64(dtype == "float64"):
        compiled = jax.jit(jx.dense).lower(x, kernel, bias).compile()
        y = np.asarray(compiled(x, kernel, bias))
    expected = x.astype(complex) @ kernel.astype(complex) + bias
    assert y.dtype == dtype and not targets(compiled)
    assert_close((y.real, y.imag), (expected.real, expected.imag), tolerance)


@pytest.mark.parametrize("x_type", ["int32", "bool", "float16"])
def test_other_inputs_are_promoted_to_the_kernel_type(x_type):
    x, kernel = small_integers(0, 5, 33, dtype=x_type), small_integers(1, 33, 7)
    y = run_native(jx.dense, x, kernel)
    assert y.dtype == F32
    assert_close(y, wide(x) @ wide(kernel), 0)


def relu_layer(x, kernel, bias):
    return jx.dense(x, kernel, bias, activation="relu")


def operands(dtype=F32):
    return tuple(small_integers(seed, *shape, dtype=dtype) for seed, shape in enumerate([(7, 33), (33, 17), (17,)]))


@functools.cache
def compiled_gradients(wanted):
    return jax.jit(jax.grad(lambda *arrays: relu_layer(*arrays).sum(), wanted)).lower(*operands()).compile()


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2)], ids=str)
def test_only_the_wanted_gradients_are_computed(backend, wanted):
    x, kernel, bias = operands()
    compiled = compiled_gradients(wanted)
    _, expected = oracle(x, kernel, bias, np.ones((7, 17)), "relu")
    assert_close(compiled(x, kernel, bias), tuple(expected[index] for index in wanted), 0)
    assert targets(compiled) == ["dense_forward", "dense_backward"]
    results = re.search(r'= (.*) custom-call\(.*"jax_xsmm_dense_backward"', compiled.as_text())[1]
    sizes = [math.prod(map(int, shape.split(","))) for shape in re.findall(r"\[([\d,]+)\]", results)]
    assert (x.size in sizes, kernel.size in sizes) == (0 in wanted, 1 in wanted)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_relu_saves_no_more_than_its_inputs_and_output(dtype):
    arrays = operands(dtype)
    y, pull_back = jax.vjp(relu_layer, *arrays)
    assert 0 < sum(saved.nbytes for saved in jax.tree.leaves(pull_back)) <= sum(a.nbytes for a in (*arrays, y))


IN_AXES = [(0, None, None), (1, None, None), (2, None, None), (None, 0, None), (None, 2, 1), (None, None, 0)]
IN_AXES += [(0, 0, 0), (1, 1, None), (0, None, 0)]


@functools.cache
def mapped_case(in_axes, members=3):
    shapes = [(7, 33), (33, 17), (17,)]
    arrays = tuple(
        small_integers(seed, *(shape if axis is None else np.insert(shape, axis, members)))
        for seed, (shape, axis) in enumerate(zip(shapes, in_axes))
    )
    cotangent = small_integers(3, members, 7, 17)
    ys, gradients = zip(
        *(
            oracle(*(a if axis is None else a.take(i, axis) for a, axis in zip(arrays, in_axes)), cotangent[i], "relu")
            for i in range(members)
        )
    )
    totals = tuple(sum(each) if axis is None else np.stack(each, axis) for each, axis in zip(zip(*gradients), in_axes))
    compiled = with_gradients(jax.vmap(relu_layer, in_axes)).lower(arrays, cotangent).compile()
    return compiled, (arrays, cotangent), (np.stack(ys), totals)


@pytest.mark.parametrize("in_axes", IN_AXES, ids=str)
def test_vmap_is_one_call_that_equals_a_loop(backend, in_axes):
    compiled, arguments, expected = mapped_case(in_axes)
    assert_close(compiled(*arguments), expected, 0)
    # With a bias each and one kernel, members are rows of a bare product, which takes a call for each gradient.
    bare = in_axes[1] is None and in_axes[2] is not None
    assert targets(compiled) == ["dense_forward", *["dense_backward"] * (2 if bare else 1)]
    assert " while(" not in compiled.as_text()


@pytest.mark.no_kernel
def test_grad_of_vmap_builds_no_weight_gradient_per_example():
    compiled, _, _ = mapped_case((0, None, None))
    assert targets(compiled)
    assert not re.search(r"\[(1,)*3,(1,)*33,17\]", compiled.as_text())


@pytest.mark.parametrize("data_outside", [True, False])
def test_nested_vmap_is_one_call(data_outside):
    x, kernels, biases = small_integers(0, 4, 33), small_integers(1, 3, 33, 17), small_integers(2, 3, 17)
    over_data, over_weights = (functools.partial(jax.vmap, in_axes=axes) for axes in [(0, None, None), (None, 0, 0)])
    layer = over_data(over_weights(relu_layer)) if data_outside else over_weights(over_data(relu_layer))
    compiled = jax.jit(layer).lower(x, kernels, biases).compile()
    expected = np.maximum(wide(x) @ wide(kernels) + biases[:, None], 0)
    assert_close(compiled(x, kernels, biases), expected.swapaxes(0, 1) if data_outside else expected, 0)
    assert targets(compiled) == ["dense_forward"]


def test_eager_calls_take_numpy_arrays():
    arrays, cotangent = operands(), small_integers(3, 7, 17)
    y, pull_back = jax.vjp(relu_layer, *arrays)
    expected_y, expected_gradients = oracle(*arrays, cotangent, "relu")
    assert_close((relu_layer(*arrays), y, pull_back(cotangent)), (expected_y, expected_y, expected_gradients), 0)


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones((7, 32), F32)}, ValueError, r"x .*33.*\(7, 32\)"),
        ({"x": np.float32(1)}, ValueError, r"x .*33.*\(\)"),
        ({"x": "digits"}, TypeError, "x .*array.*str"),
        ({"kernel": np.ones(33, F32)}, ValueError, r"kernel .*two axes.*\(33,\)"),
        ({"kernel": np.ones((2, 33, 17), F32)}, ValueError, r"kernel .*two axes.*\(2, 33, 17\)"),
        ({"kernel": None}, TypeError, "kernel .*array.*None"),
        ({"bias": np.ones(16, F32)}, ValueError, r"bias .*\(17,\).*\(16,\)"),
        ({"bias": np.ones((1, 17), F32)}, ValueError, r"bias .*\(17,\).*\(1, 17\)"),
        ({"bias": np.ones(17, "complex64")}, TypeError, "bias .*complex"),
        ({"x": np.ones((7, 33), "complex64"), "dtype": F32}, TypeError, "x .*complex"),
        ({"x": np.ones((7, 33), "int32"), "kernel": np.ones((33, 17), "int8")}, TypeError, "x or kernel .*int32"),
        ({"dtype": "int8"}, TypeError, "dtype .*floating.*int8"),
        ({"dtype": "bf16"}, TypeError, "dtype .*bf16"),
        ({"out_dtype": "int32"}, TypeError, "out_dtype .*floating.*int32"),
    ],
)
@pytest.mark.parametrize("dense", [jx.dense, jx.reference.dense], ids=["native", "reference"])
def test_bad_input_raises_while_tracing(dense, change, error, message):
    arguments = dict(zip(["x", "kernel", "bias"], operands())) | change
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: dense(**arguments))


def test_the_bias_gradient_keeps_its_digits_over_a_million_rows(backend):
    x, kernel = jnp.zeros((2**20, 2)), jnp.zeros((2, 3))
    gradient = run_native(jax.grad(lambda bias: 0.1 * jx.dense(x, kernel, bias).sum()), jnp.zeros(3))
    assert_close(gradient, np.full(3, 0.1 * 2**20), 2e-5)


def test_a_narrow_kernel_gradient_keeps_its_digits_over_many_rows(backend):
    x = jnp.full((2**17, 272), 0.1)
    gradient = run_native(jax.grad(lambda kernel, x: jx.dense(x, kernel).sum()), jnp.zeros((272, 12)), x)
    assert_close(gradient, np.full((272, 12), 0.1 * 2**17), 1e-5)


def test_the_result_is_sharded_as_its_rows_and_columns():
    x, kernel = normal(0, 4, 6), normal(1, 6, 6, scale=0.3)
    with on_mesh(jax.sharding.AxisType.Explicit):
        sharded = jax.device_put((x, kernel), (jax.P("a"), jax.P(None, "b")))
        actual = run_native(functools.partial(jx.dense, activation="tanh"), *sharded)
        assert jax.typeof(actual) == jax.typeof(sharded[0] @ sharded[1])
    assert_close(actual, np.tanh(wide(x) @ wide(kernel)), 2e-5)
