"""Batch norm where it tends to break: cancellation, nothing to count, NaN, and bad input."""

import functools
import mmap
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ops.batch_norm.oracle import ACTIVATIONS, MODES, Case, assert_agrees, check, forward, prepare
from support import assert_close, normal, on_mesh, run_native, wide, without_kernels

import jax_xsmm as jx
from jax_xsmm._core.machine import always_native

batch_norm = jax.jit(jx.batch_norm, static_argnames=("activation", "axis"))
batch_statistics = jax.jit(jx.batch_statistics, static_argnames="axis")


def test_large_values_close_together(backend):
    y, statistics = batch_norm(np.float32([[10000], [10001], [10002]]))
    np.testing.assert_allclose(y[:, 0], [-1.2247, 0, 1.2247], atol=1e-4)
    assert_close(statistics, jx.Statistics(np.array([10001]), np.array([2 / 3]), np.array([3])), 1e-7)


def huge(size):
    """A channel whose variance is huge beside an ordinary one, and the results and gradients of `with_gradients`."""
    units = np.array([size, 1])
    x, scale, dy = wide((np.array([[1, 2], [-1, 0], [0.5, -1], [-3, 4]]), normal(0, 2), normal(1, 4, 2)))
    normalized = (x - x.mean(0)) / x.std(0)
    dx = (dy - dy.mean(0) - normalized * (dy * normalized).mean(0)) * scale / x.std(0)
    operands = tuple(np.float32(array) for array in (x * units, scale, dy))
    return operands, units, (normalized * scale, dx, (dy * normalized).sum(0), normalized * scale)


@functools.cache
def with_gradients(library):
    def run(x, scale, dy):
        layer = lambda x, scale: library.batch_norm(x, scale, epsilon=0)[0]  # noqa: E731
        y, pullback = jax.vjp(layer, x, scale)
        return y, *pullback(dy), jax.jvp(layer, (x, scale), (x, scale))[1]

    return jax.jit(run)


def check_huge(library, size, place=jnp.asarray):
    (x, scale, dy), units, expected = huge(size)
    y, dx, dscale, pushed = wide(with_gradients(library)(place(x), scale, place(dy)))
    assert_close((y, dx * units, dscale, pushed), expected, 1e-5)


@pytest.mark.parametrize("size", [1e18, 1e20, 1e30])
def test_a_huge_variance(backend, size):
    assert_close(batch_norm(np.float32([[size], [-size]]))[0], np.array([[1], [-1]]), 1e-6)
    check_huge(jx, size)


@pytest.mark.parametrize("size", [1e18, 1e20, 1e30])
@pytest.mark.parametrize("way", [without_kernels("small"), without_kernels("reference"), "sharded"])
def test_a_huge_variance_off_the_plain_path(way, size):
    if way == "sharded":
        with on_mesh(jax.sharding.AxisType.Auto):
            return check_huge(jx, size, lambda array: jax.device_put(array, jax.P(("a", "b"))))
    with always_native(False):
        check_huge(jx if way == "small" else jx.reference, size)


def test_the_mean_of_bfloat16_stays_in_float32(backend):
    y, statistics = batch_norm(np.array([[1.3047], [0.8789]], jnp.bfloat16))
    assert y.dtype == jnp.bfloat16
    assert wide(y).tolist() == [[1], [-1]]
    assert statistics.mean.tolist() == [(1.3046875 + 0.87890625) / 2]


@functools.cache
def far_from_zero(shape, axis, centre, first, dtype):
    """Unit spread around `centre`, with an outlier as each channel's first value, and the right statistics."""
    case = Case(shape, axis, "statistics")
    x = centre + np.random.default_rng(0).standard_normal(shape, np.float32)
    x[tuple(0 if index in case.reduced else slice(None) for index in range(x.ndim))] += first
    x = x.astype(dtype)
    return jnp.asarray(x), forward(case, {"x": wide(x)})


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("centre", "first", "dtype"),
    [(1e4, 0, "float32"), (1e4, -1e4, "float32"), (0.5, 1e6, "float32"), (100, 1e4, "bfloat16")],
)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2_000_003, 1), -1), ((20_011, 17), -1), ((2, 2, 500_009), 1), ((3, 2, 5003, 8), (1, -1))],
    ids=["millions", "last", "first", "blocked"],
)
def test_statistics_are_accurate_far_from_zero_and_after_an_outlier(backend, shape, axis, centre, first, dtype):
    x, expected = far_from_zero(shape, axis, centre, first, dtype)
    statistics = batch_statistics(x, axis=axis)
    np.testing.assert_allclose(statistics.mean, expected["mean"], rtol=1e-6)
    np.testing.assert_allclose(statistics.var, expected["var"], rtol=1e-5)
    np.testing.assert_array_equal(statistics.count, expected["count"])


@pytest.mark.parametrize("junk", [1e30, np.nan])
def test_a_masked_first_row_costs_no_accuracy(backend, junk):
    x = np.float32(1e4 + wide(normal(0, 5000, 3)))
    x[0] = junk
    statistics = batch_statistics(x, mask=np.arange(5000)[:, None] > 0)
    np.testing.assert_allclose(statistics.mean, wide(x[1:]).mean(0), rtol=1e-6)
    np.testing.assert_allclose(statistics.var, wide(x[1:]).var(0), rtol=1e-5)


@pytest.mark.parametrize("case", [Case((500, 19), mode="given"), Case((5, 3, 100), 1, "given")], ids=["last", "first"])
def test_the_mean_is_subtracted_before_anything_is_rounded(backend, case):
    # On a grid of 1/64, adding 10,000 is exact and so must change nothing.
    compiled, (operands, mask, cotangents), _ = prepare(case._replace(activation="tanh"))
    near = operands | {name: np.round(64 * operands[name]) / 64 for name in ("x", "mean")}
    far = near | {name: near[name] + 10_000 for name in ("x", "mean")}
    (results, gradients), (expected, expected_gradients) = (compiled(one, mask, cotangents) for one in (far, near))
    assert_close((results["y"], gradients), (expected["y"], expected_gradients), 1e-5)


def test_counts_go_beyond_what_float32_can_step_through(backend):
    statistics = batch_statistics(np.ones((2**24 + 2**10, 1), jnp.bfloat16))
    assert [field.item() for field in statistics] == [1, 0, 2**24 + 2**10]


def test_offsets_beyond_32_bits():
    rows, channels = 2**20 + 1, 2**11
    # Pages that are never written take no memory.
    pages = mmap.mmap(-1, 2 * rows * channels, flags=mmap.MAP_PRIVATE)
    x = np.frombuffer(pages, jnp.bfloat16).reshape(rows, channels)
    x[-1] = np.arange(channels) % 100
    statistics = run_native(jx.batch_statistics, jax.device_put(x, may_alias=True))
    np.testing.assert_allclose(statistics.mean, wide(x[-1]) / rows, rtol=1e-6)


@pytest.mark.no_kernel
def test_merging_keeps_a_large_mean_exact_and_ignores_empty_parts():
    def part(mean, var, count):
        return jx.Statistics(*np.float32([[mean], [var], [count]]))

    merged = jx.merge_statistics([part(1e7 + 1, 1, 3), part(np.nan, np.nan, 0), part(1e7 + 1, 3, 3)])
    assert [field.item() for field in merged] == [1e7 + 1, 2, 6]
    assert [field.item() for field in jx.merge_statistics([part(0, 0, 0)] * 2)] == [0, 0, 0]


@pytest.mark.parametrize("rows", [1, 37])
def test_a_constant_column_gives_the_bias(backend, rows):
    compiled, (operands, mask, cotangents), _ = prepare(Case((rows, 19), fused=("scale", "bias"), activation=None))
    row = 1000 * operands["x"][0]
    results, gradients = compiled(operands | {"x": np.tile(row, (rows, 1))}, mask, cotangents)
    np.testing.assert_array_equal(results["y"], np.tile(operands["bias"], (rows, 1)))
    np.testing.assert_array_equal(results["mean"], row)
    np.testing.assert_array_equal(results["var"], 0)
    np.testing.assert_array_equal(gradients["scale"], 0)
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


@pytest.mark.no_kernel
@pytest.mark.parametrize("mode", MODES[:4])
@pytest.mark.parametrize(("shape", "axis"), [((0, 5), -1), ((4, 0), -1), ((3, 5, 0), 1)], ids=str)
def test_empty_arrays(shape, axis, mode):
    check(Case(shape, axis, mode))


@pytest.mark.parametrize("mode", ["together", "statistics", "merged", "axis_name"])
def test_with_everything_masked_the_statistics_are_zero(backend, mode):
    case = Case((5, 3, 7, 19), mode=mode, mask=(5, 3, 1, 19))
    compiled, (operands, mask, cotangents), _ = prepare(case)
    nothing = np.zeros_like(mask)
    results, gradients = compiled(operands, nothing, cotangents)
    assert not np.any([results[name] for name in ("mean", "var", "count")])
    assert_close(results, forward(case, wide(operands), nothing), 1e-5)
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


@pytest.mark.parametrize("junk", [np.nan, np.inf])
@pytest.mark.parametrize(
    "case",
    [
        *(Case((5, 3, 7, 19), mode=mode, mask=(5, 3, 1, 19)) for mode in MODES),
        Case((8, 37, 3), activation=None, mask=(8, 37, 1)),
        Case((5, 19, 21), 1, activation="gelu", mask=(5, 1, 21), dtype="bfloat16"),
        Case((5, 2, 9, 8), (1, -1), activation="tanh", mask=(5, 1, 9, 1)),
    ],
    ids=str,
)
def test_junk_outside_the_mask_reaches_no_statistic_and_no_gradient(backend, case, junk):
    compiled, (operands, mask, cotangents), _ = prepare(case)

    def outside(arrays, value):
        full = {name: array for name, array in arrays.items() if name in ("x", "y", "residual")}
        return arrays | {name: np.where(mask, array, value).astype(array.dtype) for name, array in full.items()}

    cotangents = outside(cotangents, 0)
    results, gradients = compiled(outside(operands, junk), mask, cotangents)
    expected, expected_gradients = compiled(operands, mask, cotangents)
    assert_agrees(case, (outside(results, 0), gradients), wide((outside(expected, 0), expected_gradients)))
    if "y" in results and np.isnan(junk):
        np.testing.assert_array_equal(np.isnan(wide(results["y"])), np.broadcast_to(~mask, case.shape))


@pytest.mark.parametrize("case", [Case((301, 3)), Case((4, 17, 5, 7), 1), Case((3, 3, 5, 7, 3), (1, -1))], ids=str)
def test_nan_that_counts_spoils_its_own_channel_and_no_other(backend, case):
    compiled, (operands, mask, cotangents), (expected, expected_gradients) = prepare(case)
    x = operands["x"].copy()
    x.flat[-1] = np.nan
    results, gradients = compiled(operands | {"x": x}, mask, cotangents)
    spoilt = np.isnan(x).any(case.reduced)
    everywhere = np.expand_dims(spoilt, case.reduced)
    for name, where in [("mean", spoilt), ("var", spoilt), ("y", everywhere)]:
        assert_close(results[name], np.where(where, np.nan, expected[name]), 1e-5)
    assert_close(np.where(everywhere, 0, gradients["x"]), np.where(everywhere, 0, expected_gradients["x"]), 1e-5)


@functools.partial(jax.jit, static_argnums=0)
def activation_and_slope(activation, z):
    identity = jx.Statistics(jnp.zeros(z.shape), jnp.ones(z.shape))
    y, pull_back = jax.vjp(lambda z: jx.batch_norm(z, activation=activation, epsilon=0, statistics=identity)[0], z)
    return y, pull_back(jnp.ones_like(y))[0]


def test_relu_keeps_nan_and_has_no_slope_there_or_at_zero(backend):
    y, slope = activation_and_slope("relu", np.float32([np.nan, 0, -0.0, -1, 2]))
    np.testing.assert_array_equal(y, [np.nan, 0, 0, 0, 2])
    np.testing.assert_array_equal(slope, [0, 0, 0, 0, 1])


@pytest.mark.parametrize(("activation", "lowest"), [("sigmoid", 0), ("tanh", -1)])
def test_gates_saturate(backend, activation, lowest):
    y, slope = activation_and_slope(activation, np.float32([-np.inf, -1e4, np.nan, 1e4, np.inf]))
    np.testing.assert_allclose(y, [lowest, lowest, np.nan, 1, 1], atol=1e-7)
    np.testing.assert_allclose(slope, [0, 0, np.nan, 0, 0], atol=1e-7)


@pytest.mark.no_kernel
@pytest.mark.parametrize("name", [name for name in ACTIVATIONS if name])
def test_an_activation_can_be_given_as_its_function(name):
    x = normal(0, 4, 3)
    by_name, by_function = (
        jax.jit(lambda x, f=f: jx.batch_norm(x, activation=f)) for f in (name, getattr(jax.nn, name))
    )
    assert by_function.lower(x).as_text() == by_name.lower(x).as_text()


def test_many_calls_at_once_give_the_bits_of_one_alone():
    compiled, arguments, _ = prepare(Case((100_003, 3)))
    alone = compiled(*arguments)
    with ThreadPoolExecutor(16) as pool:
        for together in pool.map(lambda _: jax.block_until_ready(compiled(*arguments)), range(32)):
            assert_close(together, alone, 0)


def zeros(*shape):
    return np.zeros(shape, np.float32)


BAD_BATCHES = [
    ({"x": np.zeros((4, 5, 3), np.int32)}, TypeError, r"\bx\b.*int32"),
    ({"x": "digits"}, TypeError, r"\bx\b.*str"),
    ({"x": zeros()}, ValueError, r"axis -1 .*\(\)"),
    ({"axis": 3}, ValueError, r"axis 3 .*\(4, 5, 3\)"),
    ({"axis": (0, -4)}, ValueError, "axis .*out of range"),
    ({"axis": (1, 1)}, ValueError, "axis .*repeats"),
    ({"axis": (2, -1)}, ValueError, "axis .*repeats"),
    ({"axis": 1.0}, TypeError, "axis .*integer"),
    ({"mask": np.ones((4, 5), bool)}, ValueError, r"mask .*\(4, 5, 3\).*\(4, 5\)"),
    ({"mask": np.ones((2, 4, 5, 3), bool)}, ValueError, r"mask .*\(2, 4, 5, 3\)"),
    ({"axis_name": "nowhere"}, NameError, "nowhere"),
]
BAD_LAYERS = [
    ({"scale": zeros(5)}, ValueError, r"scale .*\(3,\).*\(5,\)"),
    ({"scale": zeros(15), "axis": (1, 2)}, ValueError, r"scale .*\(5, 3\).*\(15,\)"),
    ({"scale": np.zeros(3, np.complex64)}, TypeError, "scale .*complex"),
    ({"bias": zeros(1, 3)}, ValueError, r"bias .*\(3,\).*\(1, 3\)"),
    ({"residual": zeros(5, 3)}, ValueError, r"residual .*\(4, 5, 3\).*\(5, 3\)"),
    ({"activation": "swish"}, ValueError, "activation .*relu.*swish"),
    ({"activation": jax.nn.selu}, ValueError, "activation .*selu"),
    ({"epsilon": -1e-5}, ValueError, "epsilon .*negative"),
    ({"epsilon": None}, TypeError, "epsilon .*None"),
    ({"statistics": zeros(2, 3)}, TypeError, "statistics .*Statistics"),
    ({"statistics": jx.Statistics(zeros(5), zeros(5))}, ValueError, r"statistics.mean .*\(3,\).*\(5,\)"),
    ({"statistics": jx.Statistics(zeros(3), zeros(1))}, ValueError, r"statistics.var .*\(3,\).*\(1,\)"),
    ({"statistics": jx.Statistics(zeros(3), zeros(3), zeros())}, ValueError, r"statistics.count .*\(3,\).*\(\)"),
]


@pytest.mark.no_kernel
@pytest.mark.parametrize("library", [jx, jx.reference], ids=["native", "reference"])
@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [("batch_norm", *bad) for bad in BAD_BATCHES + BAD_LAYERS] + [("batch_statistics", *bad) for bad in BAD_BATCHES],
)
def test_bad_input_is_named_while_tracing(library, function, arguments, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: getattr(library, function)(**{"x": zeros(4, 5, 3)} | arguments))


PART = jx.Statistics(zeros(3), zeros(3), zeros(3))


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    ("parts", "error", "message"),
    [
        ([], ValueError, "parts .*at least one"),
        (PART, TypeError, "parts .*sequence"),
        ([PART, zeros(3)], TypeError, r"parts\[1\] .*Statistics"),
        ([PART, PART._replace(count=None)], ValueError, r"parts\[1\] has no count"),
        ([PART, jx.Statistics(zeros(4), zeros(4), zeros(4))], ValueError, r"parts\[1\].mean .*\(3,\).*\(4,\)"),
    ],
)
def test_bad_parts_are_named(parts, error, message):
    with pytest.raises(error, match=message):
        jx.merge_statistics(parts)
