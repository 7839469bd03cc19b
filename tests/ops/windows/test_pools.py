"""The pools against loops over their windows."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, normal, run_native, wide

import jax_xsmm as jx


def by_windows(kind, x, dy, window, strides, padding):
    y, dx = np.zeros_like(dy), np.zeros_like(x)
    for pixel in np.ndindex(dy.shape[1:-1]):
        starts = [index * stride - low for index, stride, (low, _) in zip(pixel, strides, padding)]
        part = (slice(None), *(slice(max(start, 0), max(start + size, 0)) for start, size in zip(starts, window)))
        values, given = x[part].reshape(len(x), -1, x.shape[-1]), dy[:, *pixel][:, None]
        if kind == "max":
            shares = np.arange(values.shape[1])[:, None] == values.argmax(1, keepdims=True)
        else:
            shares = np.ones_like(values) / (np.prod(window) if kind == "average" else values.shape[1])
        y[:, *pixel] = (shares * values).sum(1)
        dx[part] += (shares * given).reshape(x[part].shape)
    return y, dx


POOLS = {"max": jx.max_pool, "average": jx.avg_pool, "inside": functools.partial(jx.avg_pool, count_include_pad=False)}


def check(kind, x, window, strides, padding):
    pool = functools.partial(POOLS[kind], window=window, strides=strides, padding=padding)
    dy = normal(1, *jax.eval_shape(pool, x).shape, dtype=x.dtype)

    def passes(x, dy):
        y, pull = jax.vjp(pool, x)
        return y, *pull(dy)

    results = run_native(passes, x, dy)
    assert {array.dtype for array in results} == {x.dtype}
    assert_close(
        results, by_windows(kind, *wide((x, dy)), window, strides, padding), 4e-3 if x.dtype.itemsize == 2 else 1e-6
    )


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", [*range(15), *(pytest.param(n, marks=pytest.mark.slow) for n in range(15, 200))])
def test_random_pools(seed):
    rng = np.random.default_rng(seed)
    axes = rng.choice([1, 2, 2, 3])
    window, strides = rng.integers(1, 5, axes).tolist(), rng.integers(1, 4, axes).tolist()
    padding = [tuple(rng.integers(-1, size, 2).tolist()) for size in window]
    space = [size + 2 + int(rng.integers([40, 14, 3][axes - 1])) for size in window]
    x = normal(seed, int(rng.integers(1, 4)), *space, int(rng.choice([1, 3, 16, 37])))
    x = jnp.round(2 * x).astype(jnp.bfloat16 if seed % 4 == 1 else jnp.float32)  # With ties.
    check(list(POOLS)[seed % 3], x, window, strides, padding)


@pytest.mark.smoke
@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize("window", [(3, 3), (15, 17), (16, 16)])
def test_large_images_and_windows(kind, window):
    check(kind, normal(0, 6, 32, 32, 20), window, (2, 2), ((1, 1), (0, 1)))


def test_infinities_nans_and_ties():
    x = jnp.array([-jnp.inf, -jnp.inf, 1, jnp.nan, jnp.nan, 1, 2, 2])[:, None]
    y, pull = jax.vjp(lambda x: jx.max_pool(x, (2,), 2), x)
    np.testing.assert_array_equal(y[:, 0], [-np.inf, np.nan, np.nan, 2])
    np.testing.assert_array_equal(pull(jnp.ones_like(y))[0][:, 0], [1, 0, 0, 1, 1, 0, 1, 0])


def test_whether_padding_counts():
    x = jnp.array([[1.0], [2.0]])
    assert jx.avg_pool(x, (2,), 1, padding="SAME")[:, 0].tolist() == [1.5, 1]
    assert jx.avg_pool(x, (2,), 1, padding="SAME", count_include_pad=False)[:, 0].tolist() == [1.5, 2]


@pytest.mark.parametrize(("ours", "theirs"), [(jx.max_pool, nn.max_pool), (jx.avg_pool, nn.avg_pool)])
@pytest.mark.parametrize("padding", ["SAME", "VALID", "SAME_LOWER"])
def test_they_mean_flaxs(ours, theirs, padding):
    x = normal(0, 2, 3, 7, 8, 5)
    assert_close(ours(x, (3, 2), (2, 1), padding=padding), theirs(x, (3, 2), (2, 1), padding), 1e-6)


@pytest.mark.parametrize(("pool", "saved"), [(jx.max_pool, 4 * 8 * 8 * 5), (jx.avg_pool, 0)])
def test_the_input_is_not_saved(pool, saved):
    _, pull = jax.vjp(lambda x: pool(x, (2, 2), 2), normal(0, 4, 16, 16, 5))
    assert sum(array.nbytes for array in jax.tree.leaves(pull)) == saved


@pytest.mark.no_kernel
def test_integers():
    x = jnp.array([[-3], [-5], [4]], jnp.int8)
    assert jx.max_pool(x, (2,), 2, padding=((1, 0),)).tolist() == [[-3], [4]]
    assert jx.avg_pool(x, (2,), 1).tolist() == [[-4], [-0.5]]


@pytest.mark.no_kernel
@pytest.mark.parametrize("pool", [jx.max_pool, jx.avg_pool])
@pytest.mark.parametrize(("shape", "result"), [((0, 4, 2), (0, 2, 2)), ((2, 4, 0), (2, 2, 0)), ((2, 2, 2), (2, 0, 2))])
def test_empty_axes(pool, shape, result):
    y, pull = jax.vjp(lambda x: pool(x, (3,), 1), jnp.ones(shape))
    assert y.shape == result and pull(y)[0].shape == shape and not pull(y)[0].any()


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    ("window", "error", "message"),
    [(2, TypeError, "must be a tuple"), ((2, 0), ValueError, "at least 1"), ((2, 2, 2), ValueError, "3 spatial axes")],
)
def test_bad_windows(window, error, message):
    with pytest.raises(error, match=message):
        jx.max_pool(np.ones((4, 4, 2)), window, 1)


def test_chained_calls_copy_no_image():
    def loss(x, kernel):
        return jx.avg_pool(jx.conv(jx.max_pool(jx.conv(x, kernel), (2, 2), 1), kernel), (2, 2), 1).sum()

    operands = normal(0, 3, 10, 6, 8), normal(1, 3, 3, 8, 8)
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(*operands).compile()
    assert " copy(" not in compiled.as_text()
    jax.block_until_ready(compiled(*operands))
