"""Shapes that have code of their own: narrow products, tiny mapped members, transposed kernels and single rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from ops.dense.oracle import BF16, F32, oracle, small_integers, with_gradients
from support import assert_close, buffers, normal, on_mesh, targets, wide, without_kernels

import jax_xsmm as jx

LAYOUTS = {"plain": (np.asarray, lambda kernel: kernel), "transposed": (lambda kernel: kernel.mT, jnp.matrix_transpose)}
LAYOUTS["packed"] = np.asarray, jx.pack


@functools.cache
def training(activation="relu", layout="plain", dtype=None, maps=()):
    """Each of `maps`, outermost first, names the operands that a `vmap` maps. Each member has its own gradients."""

    def layer(x, kernel, bias):
        return jx.dense(x, LAYOUTS[layout][1](kernel), bias, activation=activation, dtype=dtype, out_dtype=F32)

    function = with_gradients(layer)
    for names in maps[::-1]:
        x, kernel, bias, dy = (0 if name in names else None for name in "xkbd")
        function = jax.vmap(function, ((x, kernel, bias), dy))
    return jax.jit(function)


def arrays(rows, inputs, outputs, maps=(), sizes=(), dtype=F32):
    shapes = {"x": (rows, inputs), "k": (inputs, outputs), "b": (outputs,), "d": (rows, outputs)}
    return [
        small_integers(seed, *(size for names, size in zip(maps, sizes) if name in names), *shape, dtype=kind)
        for seed, ((name, shape), kind) in enumerate(zip(shapes.items(), (dtype, dtype, F32, F32)))
    ]


def expected(operands, activation="relu", layout="plain", maps=(), sizes=()):
    if maps:
        members = (
            expected(
                [one[i] if name in maps[0] else one for name, one in zip("xkbd", operands)],
                activation,
                layout,
                maps[1:],
                sizes[1:],
            )
            for i in range(sizes[0])
        )
        return jax.tree.map(lambda *leaves: np.stack(leaves), *members)
    y, (dx, dkernel, dbias) = oracle(*operands, activation)
    return y, (dx, LAYOUTS[layout][0](dkernel), dbias)


def arguments(operands, layout="plain"):
    x, kernel, bias, dy = operands
    return (x, LAYOUTS[layout][0](kernel), bias), dy


def assert_exact(actual, wanted):
    """The sums of small integers are exact, so each result is the right one rounded to its type."""
    assert_close(actual, jax.tree.map(lambda ours, theirs: theirs.astype(ours.dtype), actual, wanted), 0)


@pytest.mark.parametrize(
    ("sizes", "layout", "dtype"),
    [
        ((5003, 1, 1), "plain", F32),
        ((5003, 3, 3), "plain", F32),
        ((4100, 32, 1), "plain", F32),
        ((2051, 31, 2), "transposed", F32),
        ((2051, 4, 33), "plain", F32),
        ((2051, 2, 4), "packed", F32),
        ((2051, 17, 4), "plain", BF16),
        ((2051, 1, 3), "transposed", BF16),
        ((70, 45, 130), "transposed", F32),
    ],
    ids=str,
)
def test_narrow_and_transposed_products(backend, sizes, layout, dtype):
    operands = arrays(*sizes, dtype=dtype)
    assert_exact(training(layout=layout)(*arguments(operands, layout)), expected(operands, layout=layout))


@pytest.mark.parametrize(
    ("sizes", "maps", "layout", "dtype"),
    [
        ((1, 8, 16), ("xkbd",), "plain", F32),
        ((3, 5, 17), ("kd",), "plain", F32),
        ((5, 19, 2), ("xk",), "transposed", F32),
        ((1, 4, 3), ("kb",), "transposed", BF16),
        ((6, 7, 33), ("xd",), "plain", BF16),
        ((2, 3, 4), ("d",), "plain", F32),
        ((2, 3, 4), ("b",), "plain", F32),
        ((2, 5, 3), ("kb", "xd"), "plain", F32),
        ((1, 5, 3), ("x", "kd"), "transposed", F32),
    ],
    ids=str,
)
def test_tiny_members(backend, sizes, maps, layout, dtype):
    counts = (3, 37)[-len(maps) :]
    operands = arrays(*sizes, maps, counts, dtype)
    actual = training(layout=layout, maps=maps)(*arguments(operands, layout))
    assert_exact(actual, expected(operands, "relu", layout, maps, counts))


@pytest.mark.parametrize("spoilt", range(4), ids=["x", "kernel", "bias", "cotangent"])
@pytest.mark.parametrize("sizes", [(1, 3, 5), (3, 17, 2)], ids=str)
def test_a_nan_stays_in_its_member(backend, sizes, spoilt):
    operands = [array / 8 for array in arrays(*sizes, ("xkbd",), (9,))]
    wanted = expected(operands, "gelu", maps=("xkbd",), sizes=(9,))
    operands[spoilt][4] = np.nan
    actual = wide(training("gelu", maps=("xkbd",))(*arguments(operands)))
    assert np.isnan(actual[1][1][4]).all()
    assert_close(*jax.tree.map(lambda array: np.delete(array, 4, 0), (actual, wanted)), 1e-5)


@pytest.mark.parametrize(
    ("layout", "maps", "stored", "dtype"),
    [
        ("plain", (), F32, None),
        ("packed", (), F32, None),
        ("transposed", (), F32, None),
        ("plain", (), BF16, None),
        ("plain", ("xd",), F32, None),
        ("transposed", ("kb",), F32, BF16),
    ],
    ids=str,
)
def test_xla_makes_the_kernel_gradient_of_one_row(by_size, layout, maps, stored, dtype):
    operands = arrays(1, 520, 530, maps, (2,), stored)
    compiled = training("relu", layout, dtype, maps).lower(*arguments(operands, layout)).compile()
    assert "dense_backward" in targets(compiled)
    assert not {"dkernel", "dtransposed_kernel"} & buffers(compiled.as_text())
    assert_exact(compiled(*arguments(operands, layout)), expected(operands, "relu", layout, maps, (2,)))


def test_the_kernel_gradient_of_one_row_rounds_its_factors_as_the_kernels_do(by_size):
    x, kernel, dy = normal(0, 1, 520), normal(1, 520, 530), normal(2, 1, 530)
    _, (_, dkernel, _) = training(None, dtype=BF16)((x, kernel, None), dy)
    assert_close(dkernel, wide(x.astype(BF16)).T @ wide(dy.astype(BF16)), 0)


# On Auto axes XLA keeps a kernel that is larger than its input and output.
@pytest.mark.parametrize("kind", [without_kernels(AxisType.Auto), AxisType.Explicit], ids=["auto", "explicit"])
def test_the_kernel_gradient_of_one_row_on_a_mesh(by_size, kind):
    x, kernel, bias, dy = operands = arrays(1, 520, 1064)
    with on_mesh(kind):
        kernel, dy = jax.device_put((kernel, dy), jax.P(None, ("a", "b")))
        assert_exact(training()((x, kernel, bias), dy), expected(operands))
