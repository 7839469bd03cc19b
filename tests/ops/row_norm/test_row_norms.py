"""Layer, RMS and group norm against their definitions in float64 NumPy."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from ops.dense.oracle import value_and_slope
from support import assert_close, normal, run_native, seeded, targets, wide

import jax_xsmm as jx

TOLERANCES = {"float32": 1e-5, "bfloat16": 6e-3}


def oracle(name, arrays, dy, activation=None, epsilon=1e-5, axis=-1, groups=1):
    """The result, and the gradient of each array."""
    arrays, dy = wide((arrays, dy))
    x, axes = arrays["x"], sorted(np.atleast_1d(axis) % arrays["x"].ndim)
    others = tuple(one for one in range(x.ndim) if one not in axes)

    def mean(values):
        if name != "group_norm":
            return values.mean(tuple(axes), keepdims=True)
        moved = np.moveaxis(values, axis, 1)
        rows = moved.reshape(len(x), groups, -1)
        return np.moveaxis(np.broadcast_to(rows.mean(-1, keepdims=True), rows.shape).reshape(moved.shape), 1, axis)

    def centred(values):
        return values if name == "rms_norm" else values - mean(values)

    scale, bias = (
        np.expand_dims(arrays[own], others) if own in arrays else default
        for own, default in [("scale", 1), ("bias", 0)]
    )
    deviation = np.sqrt(mean(centred(x) ** 2) + epsilon)
    normalized = centred(x) / deviation
    z = normalized * scale + bias + arrays.get("residual", 0)
    y, slope = value_and_slope(activation, z)
    dz = dy * slope
    dx = (centred(dz * scale) - normalized * mean(dz * scale * normalized)) / deviation
    gradients = {"x": dx, "scale": (dz * normalized).sum(others), "bias": dz.sum(others), "residual": dz}
    return y, {own: gradients[own] for own in arrays}


@functools.partial(jax.jit, static_argnums=(0, 1, 4))
def both_passes(ops, name, arrays, dy, options):
    y, pullback = jax.vjp(lambda arrays: getattr(ops, name)(**arrays, **dict(options)), arrays)
    return y, pullback(dy)[0]


def check(name, arrays, tolerance=None, ops=jx, **options):
    x = arrays["x"]
    dy = normal(9, *x.shape, dtype=x.dtype)
    y, gradients = both_passes(ops, name, arrays, dy, tuple(options.items()))
    assert y.dtype == x.dtype and all(gradients[own].dtype == arrays[own].dtype for own in arrays)
    assert_close((y, gradients), oracle(name, arrays, dy, **options), tolerance or TOLERANCES[x.dtype.name])


def operands(shape, parameters, dtype="float32", given=("scale", "bias")):
    arrays = {"scale": 1 + normal(1, *parameters, scale=0.3), "bias": normal(2, *parameters)}
    arrays["residual"] = normal(3, *shape, dtype=dtype)
    return {"x": normal(0, *shape, dtype=dtype)} | {name: arrays[name] for name in given}


SIZES = st.sampled_from([3, 8, 5, 17, 1, 32])
SMOOTH = st.sampled_from([None, "tanh", "gelu", "sigmoid", "silu"])


@seeded(16)
@hypothesis.given(st.data())
def test_random_layer_and_rms_norms(backend, data):
    shape = data.draw(st.lists(SIZES, max_size=2)) + [data.draw(st.sampled_from([7, 8, 24, 50, 64, 129]))]
    last = data.draw(st.integers(0, len(shape) - 1))
    shape[last], shape[-1] = shape[-1], shape[last]
    axis = tuple(data.draw(st.permutations([last - len(shape), *data.draw(st.sets(st.integers(0, last))) - {last}])))
    parameters = [shape[one] for one in sorted(one % len(shape) for one in axis)]
    given, dtype = data.draw(st.sets(st.sampled_from(["scale", "bias"]))), data.draw(st.sampled_from([*TOLERANCES]))
    name = data.draw(st.sampled_from(["layer_norm", "rms_norm"]))
    check(name, operands(shape, parameters, dtype, given), axis=axis, activation=data.draw(SMOOTH))


@seeded(16)
@hypothesis.given(st.data())
def test_random_group_norms(backend, data):
    groups, width = data.draw(SIZES), data.draw(st.sampled_from([3, 4, 9, 16]))
    shape = data.draw(st.lists(SIZES, min_size=1, max_size=3))
    shape.insert(axis := data.draw(st.integers(1, len(shape))), groups * width)
    given = data.draw(st.sets(st.sampled_from(["scale", "bias", "residual"])))
    arrays = operands(shape, [groups * width], data.draw(st.sampled_from([*TOLERANCES])), given)
    check("group_norm", arrays, groups=groups, axis=axis, activation=data.draw(SMOOTH))


@pytest.mark.parametrize(
    "name, shape, dtype, options",
    [
        ("layer_norm", (1, 300_007), "float32", {"activation": "relu"}),
        ("rms_norm", (3, 70_001), "bfloat16", {"activation": "gelu"}),
        ("layer_norm", (70, 2049), "float32", {}),
        ("layer_norm", (40_000, 9), "bfloat16", {}),
        ("group_norm", (67, 3 * 2100), "float32", {"groups": 3, "activation": "silu"}),
        ("group_norm", (700, 5 * 6), "float32", {"groups": 5}),
        ("group_norm", (1, 5000, 40), "float32", {"groups": 4, "activation": "relu"}),
        ("group_norm", (35, 120, 36), "bfloat16", {"groups": 36}),
        ("group_norm", (45, 12, 7, 7), "float32", {"groups": 3, "axis": 1, "activation": "silu"}),
        ("group_norm", (3, 32, 256), "bfloat16", {"groups": 2, "axis": 1, "activation": "relu"}),
    ],
)
@pytest.mark.sampled(4)
def test_long_rows_and_many(backend, name, shape, dtype, options):
    given = ["scale", "bias", "residual"][: 3 if name == "group_norm" else 2]
    check(name, operands(shape, [shape[options.get("axis", -1)]], dtype, given), **options)


@pytest.mark.parametrize("pixels", [256, 1024])
def test_many_small_terms_of_a_channels_gradient_keep_to_the_bound(backend, pixels):
    """A float32 sum that starts with a one drops each of the others."""
    dy = np.full((16, 2, pixels), 0.99 * 2**-24, np.float32)
    dy[0, :, :8] = 1
    _, gradients = both_passes(jx, "group_norm", operands(dy.shape, [2]), dy, (("groups", 1), ("axis", 1)))
    np.testing.assert_allclose(gradients["bias"], dy.sum((0, 2), np.float64), rtol=4e-6)


FORMS = {
    "short rows": ("layer_norm", (1, -1), {}),
    "groups": ("group_norm", (1, -1, 2), {"groups": 1}),
    "channels first": ("group_norm", (-1, 2, 16), {"groups": 1, "axis": 1}),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("ops", [jx, pytest.param(jx.reference, marks=pytest.mark.no_kernel)], ids=["ours", "plain"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("repeats", [1, 3000])
@pytest.mark.parametrize(
    "row, expected",
    [
        ([10000, 10001, 10002, 10003], np.array([-3, -1, 1, 3]) / np.sqrt(5 + 4e-5)),
        ([2**24, 2**24 + 2, 2**24, 2**24], np.array([-1, 3, -1, -1]) / np.sqrt(3 + 4e-5)),
        ([1e20, -1e20] * 2, [1, -1] * 2),
        ([1e30, -1e30] * 2, [1, -1] * 2),
        ([1.2345e20] * 4, [0] * 4),
    ],
    ids=["large mean", "mean between floats", "1e20", "1e30", "constant"],
)
def test_hard_rows(backend, ops, form, repeats, row, expected):
    name, shape, options = FORMS[form]
    repeats *= 8 if form == "channels first" else 1
    x = np.tile(np.float32(row), repeats).reshape(shape)
    y, gradients = both_passes(ops, name, {"x": x}, normal(9, *x.shape), tuple(options.items()))
    np.testing.assert_allclose(y.ravel(), np.tile(expected, repeats), rtol=0, atol=1e-5)
    assert np.isfinite(gradients["x"]).all()
    if len(set(row)) > 1:
        check(name, {"x": x}, ops=ops, **options)


@pytest.mark.parametrize("size, epsilon", [(1e20, 1e-5), (1e30, 1e-5), (1e-25, 0)])
def test_an_rms_whose_square_is_out_of_range(backend, size, epsilon):
    check("rms_norm", {"x": normal(0, 3, 11, scale=size)}, epsilon=epsilon)


@pytest.mark.parametrize("name, options", [("layer_norm", {}), ("group_norm", {"groups": 3})])
def test_one_value_in_a_row_gives_the_bias(backend, name, options):
    arrays = operands((2, options.get("groups", 1)), [options.get("groups", 1)])
    arrays["x"] += 1e6
    y, gradients = both_passes(jx, name, arrays, jnp.ones_like(arrays["x"]), tuple(options.items()))
    np.testing.assert_array_equal(y, [arrays["bias"]] * 2)
    assert not gradients["x"].any() and not gradients["scale"].any() and (gradients["bias"] == 2).all()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("shape, groups", [((3, 11), 1), ((3, 9), 3), ((3, 5, 9), 3)])
@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_junk_stays_in_its_row(backend, shape, groups, junk):
    arrays, options = operands(shape, shape[-1:]), (("groups", groups),)
    spoilt = arrays | {"x": arrays["x"].at[1, ..., 0].set(junk)}
    clean, (y, gradients) = (both_passes(jx, "group_norm", one, arrays["x"], options) for one in (arrays, spoilt))
    own = np.zeros(shape, bool)
    own[1, ..., : shape[-1] // groups] = True
    for actual, expected in (y, clean[0]), (gradients["x"], clean[1]["x"]):
        assert not np.isfinite(actual[own]).any()
        np.testing.assert_array_equal(actual[~own], expected[~own])
    assert np.isfinite(gradients["scale"][shape[-1] // groups :]).all()


@pytest.mark.no_kernel
@pytest.mark.parametrize("ops", [jx, jx.reference])
@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (3, 0, 4)])
def test_empty_arrays(ops, shape):
    arrays = operands(shape, shape[-1:])
    for name, options in ("layer_norm", ()), ("group_norm", (("groups", 2),)):
        y, gradients = both_passes(ops, name, arrays, arrays["x"], options)
        assert y.shape == gradients["x"].shape == shape and not gradients["scale"].any() and not gradients["bias"].any()


def test_mixed_types(backend):
    arrays = operands((3, 5, 8), [8], "bfloat16") | {"residual": normal(3, 3, 5, 8)}
    check("group_norm", arrays | {"scale": arrays["scale"].astype(jnp.bfloat16)}, groups=2, activation="gelu")


@pytest.mark.no_kernel
def test_other_types_run_the_reference():
    with jax.enable_x64():
        check("layer_norm", wide(operands((3, 8), [8])), 1e-12)
    (entry,) = jx.explain(jx.rms_norm, np.ones((2, 3), np.float16))
    assert (entry.name, entry.native) == ("rms_norm", False) and "float16" in entry.reason


def test_an_ensemble_is_one_call_each_way_and_keeps_only_x_and_the_statistics():
    x, scale = normal(0, 3, 40, 50), normal(1, 3, 50)

    def step(ops, x, scale):
        return jax.value_and_grad(lambda *arrays: jnp.sin(jax.vmap(ops.layer_norm)(*arrays)).sum(), (0, 1))(x, scale)

    assert targets(jax.jit(functools.partial(step, jx)).lower(x, scale).compile()) == [
        "row_norm_forward",
        "row_norm_backward",
    ]
    assert_close(run_native(functools.partial(step, jx), x, scale), step(jx.reference, x, scale), 1e-5)
    _, pullback = jax.vjp(functools.partial(jx.layer_norm, activation="gelu"), x)
    assert sorted(leaf.size for leaf in jax.tree.leaves(pullback)) == [3 * 40 * 3, x.size]


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    "name, arguments, error, message",
    [
        ("layer_norm", {"scale": np.ones(3)}, ValueError, r"scale must have shape \(4,\), got \(3,\)"),
        ("rms_norm", {"bias": np.ones(4), "axis": (1, 2)}, ValueError, r"bias must have shape \(3, 4\)"),
        ("layer_norm", {"axis": 3}, ValueError, "axis 3 is out of range"),
        ("layer_norm", {"axis": (2, -1)}, ValueError, "repeats an axis"),
        ("layer_norm", {"epsilon": -1}, ValueError, "epsilon must not be negative"),
        ("layer_norm", {"activation": "selu"}, ValueError, "activation must be one of"),
        ("layer_norm", {"x": np.ones(3, int)}, TypeError, "x must have a floating-point type"),
        ("layer_norm", {"scale": np.ones(4) * 1j}, TypeError, "scale is complex"),
        ("group_norm", {"groups": 3}, ValueError, "groups must be positive and divide the 4 channels, got 3"),
        ("group_norm", {"groups": 0}, ValueError, "groups must be positive"),
        ("group_norm", {"groups": 2.0}, TypeError, "groups must be an integer"),
        ("group_norm", {"groups": 2, "axis": 0}, ValueError, "not its first, the batch"),
        ("group_norm", {"groups": 2, "residual": np.ones(4)}, ValueError, "residual must have shape"),
    ],
)
def test_bad_arguments(name, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(jx, name)(**{"x": np.ones((2, 3, 4), np.float32)} | arguments)
