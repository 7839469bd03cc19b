"""`jx.brgemm` against float64, and exactly for integers."""

import functools
import itertools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from support import assert_close, normal, on_mesh, run_native, seeded, targets, wide, without_kernels

import jax_xsmm as jx

F32, BF16 = "float32", "bfloat16"
BYTE_PAIRS = list(itertools.product(["int8", "uint8"], repeat=2))
FLOAT_PAIRS = list(itertools.product([F32, BF16], repeat=2))
BINARY_OPS = {"add": jnp.add, "mul": jnp.multiply, "max": jnp.maximum, "min": jnp.minimum}
B, M, K, N = 3, 17, 33, 67

SHAPES = [(1, 1, 1, 1), (2, 1, 1030, 257), (5, 257, 7, 1), (7, 5, 2, 15), (1, 7, 15, 17), (2, 15, 17, 33)]
SHAPES += [(3, 33, 65, 100), (100, 17, 5, 65), (2, 48, 64, 128), (1, 100, 257, 1030), (2, 4099, 33, 7)]
SHAPES += [(0, 5, 7, 17), (2, 5, 0, 17), without_kernels((2, 0, 7, 17)), without_kernels((2, 5, 7, 0))]
LIBRARIES = [pytest.param(jx.brgemm, id="native"), without_kernels(jx.reference.brgemm, id="reference")]


def integers(seed, *shape, dtype):
    """Any byte; for the other types, values so small that float32 sums of their products are exact."""
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype in ("int8", "uint8") else (-8, 8)
    return np.random.default_rng(seed).integers(low, high + 1, shape).astype(dtype)


def oracle(a, b, c=0, *, alpha=1, beta=1, bias=0, scale=1, post_ops=(), **points):
    """The formula before its conversion. It takes float64 arrays, from NumPy or JAX."""
    products = (a - points.get("a_zero_point", 0)) @ (b - points.get("b_zero_point", 0))
    y = (alpha * products.sum(0) + beta * c + bias) * scale
    for op in post_ops:
        y = getattr(jax.nn, op)(y) if isinstance(op, str) else BINARY_OPS[op[0]](y, op[1])
    return y + points.get("out_zero_point", 0)


def converted(values, dtype):
    if jnp.issubdtype(dtype, jnp.integer):
        values = np.clip(np.rint(values), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(values).astype(dtype)


def call(brgemm, arrays, ops=(), **options):
    """Pairs each binary post-op with the array of its name, so that every array can be traced."""
    post_ops = [(op, arrays[op]) if op in BINARY_OPS else op for op in ops]
    return brgemm(**{name: arrays[name] for name in arrays.keys() - BINARY_OPS.keys()}, post_ops=post_ops, **options)


@functools.cache
def program(ops=(), out_dtype=None, brgemm=jx.brgemm):
    return jax.jit(lambda arrays: call(brgemm, arrays, ops, out_dtype=out_dtype))


def assert_exact(arrays, ops=(), out_dtype=None, brgemm=jx.brgemm):
    """Compares bits, so the arrays must be such that no step before the conversion rounds."""
    actual = program(ops, out_dtype, brgemm)(arrays)
    with jax.enable_x64():
        exact = np.asarray(call(oracle, wide(arrays), ops))
    expected = converted(exact, out_dtype or (BF16 if arrays["a"].dtype == arrays["b"].dtype == BF16 else F32))
    assert actual.dtype == expected.dtype
    assert_close(actual, expected, 0)


def operands(types, shape=(B, M, K, N)):
    batch, m, k, n = shape
    return {"a": integers(0, batch, m, k, dtype=types[0]), "b": integers(1, batch, k, n, dtype=types[1])}


def zero_points(types, *a_shape):
    return {"a_zero_point": integers(2, *a_shape, dtype=types[0]), "b_zero_point": integers(3, dtype=types[1])}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("types", [(F32, F32), (BF16, BF16)], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_float_sums_of_every_shape(backend, shape, types):
    _, m, _, n = shape
    extras = {"c": integers(2, m, n, dtype=F32), "bias": integers(3, n, dtype=F32), "alpha": 0.5, "beta": -2.0}
    assert_exact(operands(types, shape) | extras)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("types", BYTE_PAIRS, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_integer_sums_of_every_shape(backend, shape, types):
    assert_exact(operands(types, shape) | zero_points(types, shape[2]), out_dtype="int32")


@pytest.mark.parametrize("types", FLOAT_PAIRS + BYTE_PAIRS, ids=str)
def test_default_result_type(backend, types):
    assert_exact(operands(types))


@pytest.mark.parametrize("types", BYTE_PAIRS, ids=str)
def test_extreme_bytes_do_not_saturate_on_the_way(backend, types):
    limits = [(np.iinfo(dtype).min, np.iinfo(dtype).max) for dtype in types]
    for a, b in itertools.product(*limits):
        arrays = {"a": np.full((2, 7, 16385), a, types[0]), "b": np.full((2, 16385, 17), b, types[1])}
        np.testing.assert_array_equal(program(out_dtype="int32")(arrays), 2 * 16385 * a * b)


@pytest.mark.parametrize("brgemm", LIBRARIES)
def test_sums_beyond_int32(backend, brgemm):
    arrays = {"a": np.full((3, 2, 30000), 255, "uint8"), "b": np.full((3, 30000, 17), 255, "uint8")}
    assert_exact(arrays, out_dtype="int32", brgemm=brgemm)
    assert_exact(arrays | {"a_zero_point": 254}, out_dtype="int32", brgemm=brgemm)
    assert_close(program(brgemm=brgemm)(arrays), np.full((2, 17), 90000.0 * 255 * 255), 2e-7)


@pytest.mark.parametrize("given", ["a_zero_point", "b_zero_point", "out_zero_point"])
@pytest.mark.parametrize("types", BYTE_PAIRS, ids=str)
def test_each_zero_point_alone_is_exact(backend, types, given):
    # float32 cannot hold this out_zero_point.
    points = zero_points(types) | {"out_zero_point": np.arange(N, dtype=np.int32) + 2**30 + 1}
    assert_exact(operands(types) | {given: points[given]}, out_dtype="int32")


@pytest.mark.parametrize("out_dtype", ["int8", "uint8", "int32"])
def test_conversion_rounds_half_to_even_and_saturates(backend, out_dtype):
    magnitudes = [0.49, 0.5, 1.5, 2.5, 126.5, 127.5, 128.5, 254.5, 255.5, 4e4, 7e4, 2**31 - 128, 2**31, 1e30, np.inf]
    values = np.array([*magnitudes, *np.negative(magnitudes)], F32)
    arrays = {"a": np.ones((1, 1, 1), F32), "b": values[None, None]}
    np.testing.assert_array_equal(program((), out_dtype)(arrays)[0], converted(wide(values), out_dtype))
    np.testing.assert_array_equal(program((), out_dtype)(arrays | {"b": np.full_like(arrays["b"], np.nan)}), 0)


@pytest.mark.parametrize("out_dtype", ["int8", "uint8", "int32", F32, BF16])
@pytest.mark.parametrize("brgemm", LIBRARIES)
def test_quantised_layer(backend, brgemm, out_dtype):
    types = "uint8", "int8"
    epilogue = {
        "c": integers(4, M, N, dtype="int32"),
        "bias": 1000 * integers(5, N, dtype="int32"),
        "scale": (2.0 ** -(8 + np.arange(N) % 4)).astype(F32),
        "max": np.float32(-200),
        "out_zero_point": integers(6, N, dtype="int32"),
    }
    assert_exact(operands(types) | zero_points(types) | epilogue, ("max",), out_dtype, brgemm)


@seeded(examples=30)
@hypothesis.given(
    shape=st.tuples(st.integers(0, 3), st.integers(1, 40), st.integers(1, 40), st.integers(1, 100)),
    types=st.sampled_from(FLOAT_PAIRS + BYTE_PAIRS),
    given=st.sets(st.sampled_from(["c", "bias", "scale", "a_zero_point", "b_zero_point", "out_zero_point"])),
    vectors=st.booleans(),
    ops=st.lists(st.sampled_from(["relu", "add", "max", "min"]), max_size=4),
    out_dtype=st.sampled_from([None, F32, BF16, "int8", "uint8", "int32"]),
)
def test_any_product_is_exact(backend, shape, types, given, vectors, ops, out_dtype):
    _, m, k, n = shape
    row = (n,) if vectors else ()
    available = zero_points(types, *((k,) if vectors else ())) | {
        "c": integers(4, m, n, dtype=BF16),
        "bias": integers(5, n, dtype=F32),
        "scale": np.asarray(2.0 ** (integers(6, *row, dtype="int32") % 3 - 2), F32),
        "out_zero_point": integers(7, *row, dtype="int32"),
        "add": integers(8, m, n, dtype=F32),
        "max": -4 * integers(9, m, 1, dtype=F32),
        "min": 4 * integers(10, *row, dtype=F32),
    }
    arrays = {name: array for name, array in available.items() if name in given or name in ops}
    assert_exact(operands(types, shape) | arrays, tuple(ops), out_dtype)


@pytest.mark.parametrize("shape", [(), (N,), (M, 1), (M, N)], ids=str)
@pytest.mark.parametrize("op", BINARY_OPS)
def test_binary_post_ops_broadcast_and_keep_nan(backend, op, shape):
    arrays = operands((F32, F32)) | {op: integers(2, *shape, dtype=F32)}
    arrays["a"][0, 3, 0] = np.nan
    if shape:
        arrays[op].flat[-1] = np.nan
    assert_exact(arrays, (op,))


@pytest.mark.parametrize("traced", [True, False])
def test_beta_zero_ignores_c(backend, traced):
    arrays, c = operands((F32, F32)), np.resize(np.array([np.nan, np.inf, 1], F32), (M, N))
    y = program()(arrays | {"c": c, "beta": 0.0}) if traced else jx.brgemm(**arrays, c=c, beta=0)
    assert_close(y, oracle(**wide(arrays)), 0)


def test_beta_zero_keeps_nan_out_of_the_gradients():
    arrays, c = operands((F32, F32)), np.full((M, N), np.nan, F32)
    actual = run_native(jax.grad(lambda a, c: jx.brgemm(a, arrays["b"], c, beta=0).sum(), (0, 1)), arrays["a"], c)
    assert_close(actual, (np.ones((M, N)) @ wide(arrays["b"]).swapaxes(1, 2), np.zeros((M, N))), 0)


def test_nan_stays_in_its_row(backend):
    arrays = operands((BF16, BF16))
    arrays["a"][:, np.arange(M) != 1] = np.nan
    assert_exact(arrays)


def every_float_array(dtype):
    shapes = {"c": (M, N), "alpha": (), "beta": (), "bias": (N,), "scale": (N,), "add": (M, 1), "mul": (M, N)}
    shapes |= {"max": (N,), "min": (M, N), "a_zero_point": (K,), "b_zero_point": (), "out_zero_point": (N,)}
    arrays = {name: normal(seed, *shape, scale=0.5) for seed, (name, shape) in enumerate(shapes.items())}
    return arrays | {"a": normal(20, B, M, K, dtype=dtype, scale=0.5), "b": normal(21, B, K, N, dtype=dtype, scale=0.5)}


CHAINS = [("gelu", "add", "sigmoid", "mul", "max", "min"), ("min", "mul", "silu", "max", "tanh", "add", "relu")]


def with_gradients(function):
    def run(arrays, cotangent):
        y, pull_back = jax.vjp(function, arrays)
        return y, *pull_back(cotangent)

    return jax.jit(run)


@functools.cache
def differentiated(brgemm, dtype, ops):
    arguments = every_float_array(dtype), normal(30, M, N)
    with jax.enable_x64():
        expected = with_gradients(lambda arrays: call(oracle, arrays, ops))(*wide(arguments))
    return with_gradients(program(ops, F32, brgemm)).lower(*arguments).compile(), arguments, expected


@pytest.mark.sampled(2)
@pytest.mark.parametrize("ops", CHAINS, ids="-".join)
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("brgemm", LIBRARIES)
def test_values_and_gradients_of_every_array(backend, brgemm, dtype, ops):
    compiled, (arrays, cotangent), (expected_y, expected_gradients) = differentiated(brgemm, dtype, ops)
    y, gradients = compiled(arrays, cotangent)
    assert bool(targets(compiled)) == (brgemm is jx.brgemm)
    assert all(gradients[name].dtype == array.dtype for name, array in arrays.items())
    assert_close(y, expected_y, 1e-5)
    assert_close(gradients, expected_gradients, 2e-5 if dtype == F32 else 2**-7)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_the_whole_epilogue_is_one_call(backend, dtype):
    _, (arrays, _), (expected, _) = differentiated(jx.brgemm, dtype, CHAINS[0])
    fused = program(CHAINS[0], F32)
    assert_close(fused(arrays), expected, 1e-5)
    assert targets(fused.lower(arrays).compile()) == ["brgemm"]


@pytest.mark.parametrize("shape", [(0, 5, 7, 17), (2, 5, 0, 17), (2, 100, 257, 65)], ids=str)
def test_gradients_of_empty_and_large_products(shape):
    arrays, cotangent = operands((F32, F32), shape), integers(2, shape[1], shape[3], dtype=F32)
    _, gradients = with_gradients(program())(arrays, cotangent)
    a, b = wide(arrays["a"]), wide(arrays["b"])
    assert_close(gradients, {"a": cotangent @ b.swapaxes(1, 2), "b": a.swapaxes(1, 2) @ cotangent}, 0)


@pytest.mark.no_kernel
def test_differentiating_an_integer_form_is_an_error():
    arrays = operands(("uint8", "int8"))
    with pytest.raises(TypeError, match="integer|int8"):
        jax.grad(lambda scale: jx.brgemm(**arrays, scale=scale).sum())(0.5)


@pytest.mark.no_kernel
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2**-11), ("float64", 1e-14)])
def test_other_types_run_in_plain_jax(dtype, tolerance):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(dtype) for shape in [(B, M, K), (B, K, N)])
    with jax.enable_x64(dtype == "float64"):
        compiled = jax.jit(jx.brgemm).lower(a, b).compile()
        y = compiled(a, b)
    assert y.dtype == dtype and not targets(compiled)
    assert_close(y, oracle(wide(a), wide(b)), tolerance)


@pytest.mark.parametrize(
    "axes",
    [
        *[{"a": 0}, {"b": 3}, {"a": 2, "b": 0}, {"c": 1, "beta": 0, "alpha": 0}, {"bias": 1, "scale": 0, "add": 0}],
        *[{"a_zero_point": 1, "out_zero_point": 0}, {"b_zero_point": 0}],
    ],
    ids="-".join,
)
@pytest.mark.parametrize("types", [(F32, F32), ("uint8", "int8")], ids=str)
def test_vmap_is_one_call_that_equals_a_loop(types, axes):
    shapes = {"c": (5, 17), "alpha": (), "beta": (), "bias": (17,), "scale": (), "add": (5, 1), "out_zero_point": ()}
    shared = {name: integers(seed, *shape, dtype=F32) / 4 for seed, (name, shape) in enumerate(shapes.items())}
    shared |= operands(types, (2, 5, 7, 17)) | zero_points(types, 7)
    members = [shared | {name: shared[name] // divisor for name in axes} for divisor in (1, 2, 3)]
    stacked = shared | {name: np.stack([member[name] for member in members], axis) for name, axis in axes.items()}
    mapped = jax.vmap(program(("add",)), [{name: axes.get(name) for name in shared}])
    compiled = jax.jit(mapped).lower(stacked).compile()
    with jax.enable_x64():
        expected = np.stack([call(oracle, wide(member), ("add",)) for member in members])
    assert_close(compiled(stacked), expected, 2e-7)
    assert targets(compiled) == ["brgemm"] and " while(" not in compiled.as_text()


def blocked_dense(x, kernel, bias):
    """`[N/bn, C/bc, bn, bc]`, `[K/bk, C/bc, bc, bk]` and `[K/bk, bk]` give `[N/bn, K/bk, bn, bk]`."""

    def block(x, kernel, bias):
        return jx.brgemm(x, kernel, bias=bias, post_ops=["relu"])

    return jax.vmap(jax.vmap(block, (None, 0, 0)), (0, None, None))(x, kernel, bias)


def blocked_operands(types):
    return (
        integers(0, 4, 3, 15, 33, dtype=types[0]),
        integers(1, 5, 3, 33, 17, dtype=types[1]),
        integers(2, 5, 17, dtype=F32),
    )


@functools.cache
def compiled_blocked_dense(types):
    return jax.jit(blocked_dense).lower(*blocked_operands(types)).compile()


@pytest.mark.parametrize("types", [(F32, F32), (BF16, BF16), ("uint8", "int8")], ids=str)
def test_the_blocked_dense_layer_is_one_call_that_copies_nothing(backend, types):
    compiled, (x, kernel, bias) = compiled_blocked_dense(types), blocked_operands(types)
    y = compiled(x, kernel, bias)
    expected = np.maximum(np.einsum("ncij,kcjl->nkil", wide(x), wide(kernel)) + bias[:, None], 0)
    assert_close(y, converted(expected, y.dtype), 0)
    assert targets(compiled) == ["brgemm"] and " while(" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < min(x.nbytes, kernel.nbytes)


def test_gradients_of_the_blocked_dense_layer():
    arrays, cotangent = blocked_operands((F32, F32)), integers(3, 4, 5, 15, 17, dtype=F32)
    y, actual = run_native(with_gradients(lambda arrays: blocked_dense(*arrays)), arrays, cotangent)
    (x, kernel, _), dz = wide(arrays), wide(cotangent) * (np.asarray(y) > 0)
    expected = np.einsum("nkil,kcjl->ncij", dz, kernel), np.einsum("ncij,nkil->kcjl", x, dz), dz.sum((0, 2))
    assert_close(actual, expected, 0)


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": np.ones((M, K), F32)}, ValueError, r"a .*\[B, M, K\].*\(17, 33\)"),
        ({"b": np.ones((2, K, N), F32)}, ValueError, r"b .*\[3, 33, N\].*\(2, 33, 67\)"),
        ({"b": np.ones((B, 32, N), F32)}, ValueError, r"b .*\[3, 33, N\].*\(3, 32, 67\)"),
        ({"b": np.ones((B, K, N), "int8")}, TypeError, "a and b .*float32 and int8"),
        (operands(("int32", "int32")), TypeError, "a and b .*int32"),
        ({"c": np.ones((N, M), F32)}, ValueError, r"c .*\(17, 67\).*\(67, 17\)"),
        ({"alpha": np.ones(N, F32)}, ValueError, r"alpha .*\(\).*\(67,\)"),
        ({"bias": np.ones(M, F32)}, ValueError, r"bias .*\(67,\).*\(17,\)"),
        ({"scale": np.ones(M, F32)}, ValueError, r"scale .*\(67,\).*\(17,\)"),
        ({"a_zero_point": np.ones(M, F32)}, ValueError, r"a_zero_point .*\(33,\).*\(17,\)"),
        ({"b_zero_point": np.ones(N, F32)}, ValueError, r"b_zero_point .*\(\).*\(67,\)"),
        ({"out_zero_point": np.ones(M, F32)}, ValueError, r"out_zero_point .*\(67,\).*\(17,\)"),
        (operands(("uint8", "int8")) | {"a_zero_point": 0.5}, TypeError, "a_zero_point .*integer.*float32"),
        ({"post_ops": "relu"}, TypeError, "post_ops .*sequence"),
        ({"post_ops": ["relu", "softmax"]}, ValueError, r"post_ops\[1\].*softmax"),
        ({"post_ops": [("sub", 1.0)]}, ValueError, r"post_ops\[0\].*add.*sub"),
        ({"post_ops": [("add",)]}, ValueError, r"post_ops\[0\].*\(op, array\)"),
        ({"post_ops": [("add", np.ones(M, F32))]}, ValueError, r"post_ops\[0\].*\(17, 67\).*\(17,\)"),
        ({"out_dtype": "int16"}, TypeError, "out_dtype .*int16"),
    ],
)
def test_bad_input_raises_while_tracing(change, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jx.brgemm(**operands((F32, F32)) | change))


def test_the_result_is_sharded_as_its_rows_and_columns():
    x, kernel = normal(0, 4, 6), normal(1, 6, 6, scale=0.3)
    with on_mesh(jax.sharding.AxisType.Explicit):
        sharded = jax.device_put((x, kernel), (jax.P("a"), jax.P(None, "b")))
        actual = run_native(lambda x, kernel: jx.brgemm(x[None], kernel[None]), *sharded)
        assert jax.typeof(actual) == jax.typeof(sharded[0] @ sharded[1])
    assert_close(actual, wide(x) @ wide(kernel), 2e-5)
