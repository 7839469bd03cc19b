"""`dot_product_attention` against `jax.nn`'s, in float64."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, normal, run_native, seeded, targets, wide

import jax_xsmm as jx


def flags(seed, *shape, share=0.7):
    return np.random.default_rng(seed).random(shape) < share


def oracle(query, key, value, bias=None, *, dropout_mask=None, dropout_rate=0.0, scale=None, **masks):
    """`jax.nn`'s function takes its softmax in float32, and has no dropout. A test holds this one to it."""
    *batch, queries, heads, depth = query.shape
    keys, group = key.shape[-3], heads // key.shape[-2]
    key, value = (jnp.repeat(one, group, -2) for one in (key, value))
    scores = jnp.einsum("...tnh,...snh->...nts", query, key) * (depth**-0.5 if scale is None else scale)
    t, s = np.arange(queries)[:, None], np.arange(keys)
    window = masks.get("local_window_size", (queries, keys))
    left, right = (window, window) if isinstance(window, int) else window
    is_open = (
        masks.get("mask", True)
        & (t - left <= s)
        & (s <= t + (0 if masks.get("is_causal") else keys))
        & (s <= t + right)
    )
    if "key_value_seq_lengths" in masks:
        is_open = is_open & (s < masks["key_value_seq_lengths"][..., None, None, None])
    weights = jax.nn.softmax(jnp.where(is_open, scores + (0 if bias is None else bias), -1e38))
    if dropout_mask is not None:
        weights = weights * dropout_mask / (1 - dropout_rate)
    y = jnp.einsum("...nts,...snv->...tnv", weights, value)
    lengths = masks.get("query_seq_lengths", np.full(batch, queries))
    return y * (t[..., None] < lengths[..., None, None, None])


def with_gradients(attention, **options):
    def run(*operands):
        y, pull_back = jax.vjp(functools.partial(attention, **options), *operands)
        return y, pull_back(normal(7, *y.shape, dtype=jnp.bfloat16).astype(y.dtype))

    return run


def check(operands, options, tolerance=2e-5, floor=0.0):
    """An array is judged on its own scale, or on the `floor` if that is larger."""
    actual = run_native(with_gradients(jx.dot_product_attention, **options), *operands)
    assert [one.dtype for one in actual[1]] == [one.dtype for one in operands]
    with jax.enable_x64():
        expected = jax.jit(with_gradients(oracle, **options))(*wide(operands))
    assert jax.tree.map(np.shape, actual) == jax.tree.map(np.shape, expected)
    assert_close(*jax.tree.map(lambda array: np.append(array, floor), wide((actual, expected))), tolerance)


def heads(batch, queries, keys, count, key_count, depth, width, dtype=jnp.float32):
    shapes = (queries, count, depth), (keys, key_count, depth), (keys, key_count, width)
    return [normal(seed, *batch, *shape, dtype=dtype) for seed, shape in enumerate(shapes)]


LENGTHS = np.int32([70, 0, 33])
OPTIONS = {
    "plain": {},
    "causal": {"is_causal": True, "scale": 0.4},
    "window": {"local_window_size": (20, 3)},
    "causal window": {"local_window_size": 5, "is_causal": True},
    "lengths": {"query_seq_lengths": LENGTHS[::-1], "key_value_seq_lengths": LENGTHS},
    "mask": {"mask": flags(0, 3, 1, 61, 70) & (np.arange(70) < 30) & (np.arange(61)[:, None] < 55)},
    "mask of the keys": {"mask": np.arange(70) // 16 % 2 == 1},
    "mask of the queries": {"mask": flags(1, 4, 61, 1)},
}


@pytest.mark.sampled(2)
@pytest.mark.no_kernel
@pytest.mark.parametrize("name", OPTIONS)
def test_the_oracle_and_the_reference_are_jaxs_function(name):
    operands = *heads((3,), 61, 70, 4, 2, 8, 8), normal(3, 4, 61, 70)
    functions = oracle, jx.reference.dot_product_attention, jax.nn.dot_product_attention
    *ours, expected = (jax.jit(with_gradients(one, **OPTIONS[name]))(*operands) for one in functions)
    assert_close(ours, [expected] * 2, 1e-5)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_option(backend, name, dtype):
    check(heads((3,), 61, 70, 4, 2, 12, 5, dtype), OPTIONS[name], 2e-5 if dtype == "float32" else 2e-2)


def test_values_with_a_large_mean_leave_bfloat16_gradients_their_digits(backend):
    query, key, value = heads((), 60, 40, 1, 1, 8, 8, jnp.bfloat16)
    check([query * 0, key + 8, value + 30], {}, 2e-2)


def test_one_long_head(backend):
    check(heads((), 700, 1100, 1, 1, 8, 8), {"local_window_size": (650, 0)})


@pytest.mark.parametrize("count", [1, 4])
def test_one_query_against_a_cache(backend, count):
    operands, options = heads((2,), 1, 900, count, 1, 40, 24), {"key_value_seq_lengths": np.int32([900, 517])}
    actual = run_native(functools.partial(jx.dot_product_attention, **options), *operands)
    with jax.enable_x64():
        assert_close(actual, oracle(*wide(operands), **options), 2e-5)
    check(operands, options)


@seeded(25)
@given(st.data())
def test_any_shape_and_broadcast(backend, data):
    batch = data.draw(st.sampled_from([(), (1,), (3,), (2, 3)]))
    queries, keys = data.draw(st.sampled_from([1, 5, 50])), data.draw(st.sampled_from([2, 17, 40]))
    key_count, group, depth, width = (data.draw(st.integers(1, most)) for most in (2, 3, 20, 20))
    pairs = *batch, key_count * group, queries, keys

    def shape(kept=0):
        own = [size if axis >= len(pairs) - kept or data.draw(st.booleans()) else 1 for axis, size in enumerate(pairs)]
        return own[data.draw(st.integers(0, len(pairs) - kept)) :]

    options = {"is_causal": data.draw(st.booleans())}
    if data.draw(st.booleans()):
        options["mask"] = flags(0, *shape(), share=0.9)
    if data.draw(st.booleans()):
        options |= {"dropout_mask": flags(1, *shape(), share=0.9), "dropout_rate": 0.25}
    # The few gradients of tiny heads may cancel.
    check(
        [*heads(batch, queries, keys, key_count * group, key_count, depth, width), normal(3, *shape(1))],
        options,
        floor=0.1,
    )


def line(*values, heads=1):
    return np.float32(values).reshape(1, -1, heads, 1)


QUERY, KEY, VALUE = line(1), line(0, 1), line(1, 3)


def one_head(query=QUERY, key=KEY, value=VALUE, **options):
    """The result, and the gradients of its sum."""

    def total(*operands):
        y = jx.dot_product_attention(*operands, **options, scale=1)
        return y.sum(), y

    gradients, y = run_native(jax.grad(total, (0, 1, 2), has_aux=True), query, key, value)
    return {name: np.ravel(array) for name, array in zip(("y", "query", "key", "value"), (y, *gradients))}


EDGES = {
    "no open key": ({"mask": np.zeros(2, bool)}, {"y": [2], "value": [0.5, 0.5], "query": [0], "key": [0, 0]}),
    "a low bias": ({"bias": np.float32([-1e4, -1e4])}, {"y": [2.4621172]}),
    "a bias that rounds the scores away": ({"bias": np.float32([-1e9, -1e9])}, {"y": [2], "query": [0.5]}),
    "open only at the end": (
        {"key": line(*[1] * 600), "value": line(*range(600)), "mask": np.arange(600) >= 598},
        {"y": [598.5]},
    ),
    "low scores": ({"key": line(-3e5, -3e5)}, {"y": [2], "value": [0.5, 0.5]}),
    "high scores": ({"key": line(1e8, 1e8)}, {"y": [2], "value": [0.5, 0.5]}),
    "causal with more keys": (
        {"query": line(0, 0), "key": line(0, 1, 2), "value": line(1, 3, 8), "is_causal": True},
        {"y": [1, 2]},
    ),
    "causal with more queries": ({"query": line(0, 0, 0), "is_causal": True}, {"y": [1, 2, 2]}),
    "grouped heads": (
        {"query": line(1, 1, 1, 1, heads=4), "key": line(0, 1, heads=2), "value": line(1, 3, heads=2)},
        {"y": [1, 1, 3, 3], "value": [2, 2]},
    ),
    "as many examples as key heads": (
        {
            "query": jnp.ones((2, 1, 4, 1)),
            "key": jnp.ones((2, 2, 2, 1)),
            "value": jnp.broadcast_to(line(1, 3), (2, 2, 2, 1)),
            "mask": np.eye(2, dtype=bool)[:, None, None],
        },
        {"y": [1] * 4 + [3] * 4},
    ),
    "one real key": ({"key_value_seq_lengths": [1]}, {"y": [1]}),
    "no real key": ({"key_value_seq_lengths": [0]}, {"y": [2]}),
    "no real query": ({"query_seq_lengths": [0]}, {"y": [0], "value": [0, 0]}),
    "no key at all": ({"key": jnp.ones((1, 0, 1, 1)), "value": jnp.ones((1, 0, 1, 1))}, {"y": [0], "query": [0]}),
    "a window": (
        {"query": line(0, 0, 0), "key": line(0, 1, 2), "value": line(1, 3, 8), "local_window_size": (1, 0)},
        {"y": [1, 2, 5.5]},
    ),
    "a bias below the mask's fill": (
        {"key": line(*[0] * 32), "value": line(*range(32)), "mask": np.arange(32) < 16, "bias": np.float32(-np.inf)},
        {"y": [23.5]},
    ),
    "a score that outweighs a low bias": (
        {"key": line(*[0] * 16, 3e4), "value": line(*range(17)), "bias": np.float32([0] * 16 + [-1e4])},
        {"y": [16]},
    ),
    "a NaN": ({"key": line(0, np.nan)}, {"y": [np.nan]}),
    "scores that are all minus infinity": ({"bias": np.float32(-np.inf)}, {"y": [np.nan]}),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", EDGES)
def test_edge_cases(backend, name):
    arguments, expected = EDGES[name]
    actual = one_head(**arguments)
    for part, values in expected.items():
        np.testing.assert_allclose(actual[part], values, rtol=1e-6, atol=1e-7, err_msg=part)


def test_a_shared_bias_gets_the_sum_of_its_gradients(backend):
    query, key, value = (jnp.tile(one, (3, 1, 1, 1)) for one in (line(0), line(0, 1), line(1, 3)))
    gradient = run_native(jax.grad(lambda bias: jx.dot_product_attention(query, key, value, bias).sum()), jnp.zeros(2))
    np.testing.assert_allclose(gradient, [-1.5, 1.5], rtol=1e-6)


@pytest.mark.parametrize("way", ["is_causal", "mask"])
def test_shut_blocks_are_not_read(backend, way):
    query, key, value = heads((), 200, 200, 1, 1, 4, 4)
    options = {"is_causal": True} if way == "is_causal" else {"mask": np.tri(200, dtype=bool)}
    attention = functools.partial(jx.dot_product_attention, **options)
    y = run_native(attention, query, key, value.at[150:].set(np.nan))
    np.testing.assert_array_equal(y[:96], attention(query, key, value)[:96])


def test_blocks_that_a_bias_shuts_are_not_read(backend):
    query, key, value = heads((), 50, 200, 1, 1, 4, 4)
    bias = np.where(np.arange(200) < 64, 0, -1e4).astype(np.float32)
    y = run_native(jx.dot_product_attention, query, key, value.at[64:].set(np.nan), bias)
    assert_close(y, oracle(query, key[:64], value[:64]), 1e-5)


@pytest.mark.no_kernel
@pytest.mark.parametrize("empty", range(6))
def test_empty_axes(empty):
    sizes = [0 if axis == empty else size for axis, size in enumerate((2, 3, 5, 2, 4, 3))]
    batch, queries, keys, count, depth, width = sizes
    operands = heads((batch,), queries, keys, count, count, depth, width)
    actual, expected = (
        jax.jit(with_gradients(ops.dot_product_attention, is_causal=True))(*operands) for ops in (jx, jx.reference)
    )
    assert_close(actual, expected, 1e-5)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(actual))


@pytest.mark.parametrize("first", [(0, 1, 2), (0,), (0, 1)])
def test_heads_are_read_where_they_lie(backend, first):
    def swapped(array, index):
        return array.swapaxes(1, 2) if index in first else array

    def attention(function, *operands):
        return swapped(function(*map(swapped, operands, range(3)), is_causal=True), 2)

    def step(function, operands, cotangent):
        y, pull_back = jax.vjp(functools.partial(attention, function), *operands)
        return y, pull_back(cotangent)

    operands = list(map(swapped, heads((2,), 9, 11, 4, 2, 8, 6), range(3)))
    cotangent = swapped(normal(3, 2, 9, 4, 6), 2)
    compiled = jax.jit(functools.partial(step, jx.dot_product_attention)).lower(operands, cotangent).compile()
    assert targets(compiled) == ["attention_forward", "attention_backward"]
    assert not re.search(r"f32\S* (transpose|copy)\(", compiled.as_text())
    assert_close(compiled(operands, cotangent), step(oracle, operands, cotangent), 1e-5)


@pytest.mark.no_kernel
def test_memory_grows_with_the_length():
    operand, lengths = jax.ShapeDtypeStruct((1, 16384, 2, 32), np.float32), np.int32([16000])
    step = with_gradients(jx.dot_product_attention, is_causal=True, local_window_size=999, query_seq_lengths=lengths)
    assert jax.jit(step).lower(*[operand] * 3).compile().memory_analysis().temp_size_in_bytes < 20 << 20


@pytest.mark.no_kernel
@pytest.mark.parametrize("length", [20, 60])
def test_many_cotangents_of_a_small_call_with_large_scores(by_size, length):
    query, key, value = heads((1,), length, length, 2, 2, 8, 8)

    def total(value):
        return jx.dot_product_attention(1e4 * query, 1e4 * key, value).sum() * jnp.ones(8)

    np.testing.assert_allclose(jax.jit(jax.jacrev(total))(value)[0].sum(), 16 * length, rtol=1e-6)


def test_dtype_rounds_the_operands_and_is_the_results(backend):
    operands = heads((2,), 9, 11, 2, 2, 8, 6)
    y = run_native(functools.partial(jx.dot_product_attention, dtype=jnp.bfloat16), *operands)
    np.testing.assert_array_equal(
        y, jx.dot_product_attention(*(one.astype(jnp.bfloat16) for one in operands)), strict=True
    )


@pytest.mark.no_kernel
def test_other_types_run_the_reference():
    with jax.enable_x64():
        operands = heads((2,), 9, 11, 2, 2, 8, 6, jnp.float64)
        assert_close(jx.dot_product_attention(*operands), oracle(*operands), 1e-13)
    assert jx.dot_product_attention(*heads((), 3, 3, 1, 1, 2, 2, jnp.float16), is_causal=True).dtype == jnp.float16


def test_a_traced_scale_has_a_gradient():
    operands = heads((2,), 9, 11, 2, 2, 8, 6)
    actual, expected = (
        jax.jit(jax.grad(lambda scale, f=f: jnp.sin(f(*operands, scale=scale)).sum()))(0.3)
        for f in (jx.dot_product_attention, oracle)
    )
    assert_close(actual, expected, 1e-5)


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": jnp.ones((3, 4))}, "query must have shape"),
        ({"key": jnp.ones((2, 5, 2, 7))}, "key must have shape"),
        ({"key": jnp.ones((2, 5, 3, 8))}, "key must have heads that divide"),
        ({"value": jnp.ones((2, 6, 2, 8))}, "value must have shape"),
        ({"bias": jnp.ones((3, 4))}, "bias must broadcast"),
        ({"bias": jnp.ones(5, complex)}, "bias is complex"),
        ({"mask": jnp.ones(5)}, "mask must be booleans"),
        ({"dropout_rate": 0.1}, "needs a dropout_mask"),
        ({"dropout_rate": 1, "dropout_mask": True}, "dropout_rate must be"),
        ({"local_window_size": (1, 2, 3)}, "local_window_size must be"),
        ({"local_window_size": 1.5}, "local_window_size must be"),
        ({"query_seq_lengths": [1, 2, 3]}, "query_seq_lengths must broadcast"),
        ({"scale": "big"}, "scale must be a number"),
        ({"dtype": jnp.complex64}, "must be real"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = dict(zip(("query", "key", "value"), heads((2,), 3, 5, 4, 2, 8, 8))) | change
    with pytest.raises((TypeError, ValueError), match=message):
        jx.dot_product_attention(**arguments)
