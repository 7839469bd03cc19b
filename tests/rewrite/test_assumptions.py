"""Programs that look like what the patterns know, and are not. All run under the settings that users have."""

import contextlib
import functools
import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from rewrite.checks import assert_alike, assert_same, found, layer, noise, only, recurrent
from support import targets

import jax_xsmm as jx

pytestmark = [pytest.mark.smoke, pytest.mark.usefixtures("by_size")]

X, KERNEL, XS = noise(0, 64, 128), noise(1, 128, 128, scale=0.05), noise(2, 6, 64, 128)
IMAGES, FILTERS = noise(3, 2, 4, 4, 4), noise(4, 4, 4, 3, 3)


TOKENS = pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="this JAX cannot scan over a token")


def needs(function, parameter):
    return pytest.mark.skipif(parameter not in inspect.signature(function).parameters, reason="this JAX has none")


def reasons(function, *args):
    return " ".join(entry.reason for entry in jx.explain(jx.accelerate(function), *args) if not entry.native)


@pytest.mark.parametrize("function", [jnp.sign, jax.nn.relu.fun], ids=["sign", "relu"])
@pytest.mark.parametrize("by_defjvps", [False, True])
def test_a_users_rule_sees_its_own_axes(function, by_defjvps, kernels):
    surrogate, slopes = jax.custom_jvp(function), np.arange(4, dtype="f")[:, None, None]
    if by_defjvps:
        surrogate.defjvps(lambda tangent, value, x: tangent * slopes)
    else:
        surrogate.defjvp(lambda primals, tangents: (surrogate(*primals), tangents[0] * slopes))
    assert_same(lambda x, kernel: surrogate(lax.conv(x, kernel, (1, 1), "SAME")), IMAGES, FILTERS)


def test_a_rule_with_a_callback_stays_in_its_loop():
    @jax.custom_jvp
    def doubled(x):
        return 2 * x

    @doubled.defjvp
    def rule(primals, tangents):
        slope = jax.pure_callback(np.cos, jax.ShapeDtypeStruct(X.shape, X.dtype), *primals)
        return doubled(*primals), slope * tangents[0]

    assert_same(
        lambda kernel, xs: lax.scan(lambda h, x: (jnp.tanh(h @ kernel + doubled(x) @ kernel), h), X, xs), KERNEL, XS
    )


def test_a_rule_that_raises_is_no_error_until_it_is_used():
    function = jax.custom_jvp(jax.nn.relu.fun)
    function.defjvp(lambda primals, tangents: 1 // 0)
    assert_alike(jx.accelerate(lambda x: function(x @ KERNEL + 1))(X), function(X @ KERNEL + 1))


def test_a_complex_literal_in_a_rule():
    turned = jax.custom_jvp(lambda x: (x * (1 + 2j)).imag)
    turned.defjvps(lambda tangent, value, x: tangent)
    with warnings.catch_warnings(action="error"):
        assert_same(lambda x: turned(x @ KERNEL + 1), X)


def over_a_mutable_array(xs):
    total = jax.new_ref(jnp.zeros(X.shape))
    return lax.scan(lambda h, x: (jnp.tanh(h @ KERNEL + total[...] + x), jax.ref.addupdate(total, ..., h)), X, xs)[0]


def closing_over_a_mutable_array(xs):
    with jax.ensure_compile_time_eval():
        bias = jax.new_ref(jnp.asarray(X))
    return lax.scan(lambda h, x: (jnp.tanh(h @ KERNEL + bias[...] + x), h), X, xs)


def carrying_a_token(xs):
    def step(carry, x):
        return (jnp.tanh(carry[0] @ KERNEL + x), lax.after_all(carry[1])), None

    return lax.scan(step, (X, lax.create_token()), xs)[0][0]


def with_both_inside_a_step(xs):
    def step(h, x):
        lax.after_all(lax.create_token())
        scratch = jax.new_ref(x @ KERNEL)
        scratch[0] += h[1]
        return jnp.tanh(h @ KERNEL + scratch[...]), h

    return lax.scan(step, X, xs)


@pytest.mark.parametrize(
    "function",
    [
        over_a_mutable_array,
        closing_over_a_mutable_array,
        with_both_inside_a_step,
        pytest.param(carrying_a_token, marks=TOKENS),
    ],
)
def test_loops_with_values_that_are_no_arrays(function):
    for outside in (lambda f: f), jax.jit:
        assert_alike(outside(jx.accelerate(function))(XS), jax.jit(function)(XS))
    assert reasons(function, XS)


@needs(jax.random.bits, "num_streams")
@pytest.mark.parametrize("shape", [(4,), (4096,)])
def test_several_streams_of_random_bits(shape):
    function = functools.partial(jax.random.bits, shape=shape, num_streams=2)
    assert_alike(jx.accelerate(function)(jax.random.key(0)), function(jax.random.key(0)))


@needs(jnp.dot, "reduction_order")
def test_a_product_keeps_its_order_of_reduction():
    def function(x):
        return jnp.tanh(jnp.dot(x, KERNEL, reduction_order="unordered") + 1)

    assert "reduction_order" in str(jax.make_jaxpr(jx.accelerate(function))(X))
    assert "reduction_order" in reasons(function, X)


def test_an_accuracy_or_a_wider_product_is_kept():
    def function(x):
        root = lax.rsqrt(x.var(0) + 1, accuracy=lax.AccuracyMode.HIGHEST)
        return (x - x.mean(0)) * root, lax.tanh(x @ KERNEL + 1, accuracy=lax.AccuracyMode.HIGHEST)

    assert str(jax.make_jaxpr(jx.accelerate(function))(X)).count("HIGHEST") == 2


@pytest.mark.parametrize("rows", [2, 64], ids=["small", "native"])
def test_a_products_own_precision_wins_over_the_default(rows):
    product = functools.partial(jnp.matmul, precision="highest")

    def function(kernel, xs):
        h, _ = lax.scan(lambda h, x: (jnp.tanh(product(h, kernel) + product(x, kernel)), None), xs[0], xs)
        return jnp.tanh(product(h, kernel) + 1)

    with jax.default_matmul_precision("F16_F16_F16"):
        assert len(assert_same(function, KERNEL, XS[:, :rows])) == (2 if rows == 64 else 1)


def linear_cell(xs, kernel=KERNEL, h=0 * X):
    return lax.scan(lambda h, x: (x @ kernel + h @ KERNEL.T,) * 2, h, xs)[1]


def standardised(x, axis):
    mean, variance = x.mean(axis, keepdims=True), x.var(axis, keepdims=True)
    return (x - mean) * lax.rsqrt(variance + 1e-3), variance


def scaled_by_its_variance(scale):
    y, variance = standardised(jnp.asarray(X), 0)
    return y * scale * 1, jnp.exp(variance) * scale


LINEAR = {
    "cell in its input": (linear_cell, XS),
    "cell in its kernel": (lambda kernel: linear_cell(XS, kernel), KERNEL),
    "cell in its state": (lambda h: linear_cell(0 * XS, h=h), X),
    "batch norm in its scale": (scaled_by_its_variance, X[0]),
    "layer norm in its scale": (lambda scale: standardised(jnp.asarray(X), 1)[0] * scale, X[0]),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", LINEAR)
def test_what_is_linear_can_be_transposed(name, kernels):
    function, point = LINEAR[name]
    cotangent = jax.jit(function)(point)
    assert found(jx.accelerate(function), point)

    def transposed(cotangent):
        return jax.linear_transpose(jx.accelerate(function), point)(cotangent)

    for run in transposed, jax.jit(transposed):
        assert_alike(run(cotangent), jax.vjp(function, point)[1](cotangent))


def test_a_linear_cell_in_a_solver(kernels):
    def solve(function):
        return jax.scipy.sparse.linalg.bicgstab(lambda xs: 4 * xs + function(xs), XS, tol=1e-6)[0]

    assert_alike(solve(jx.accelerate(linear_cell)), solve(linear_cell), 1e-4)


@pytest.mark.parametrize("mapped", [0, 1, 2])
def test_statistics_are_not_mapped_with_a_scale_a_bias_or_a_residual(mapped, kernels):
    def function(x, scale, bias, residual):
        return jax.nn.relu((x - x.mean(0)) * lax.rsqrt(x.var(0) + 1e-3) * scale + bias + residual), x.mean(0)

    args = [np.stack([one, -one]) if index == mapped else one for index, one in enumerate((X[0], X[1], X[::-1]))]
    axes = None, *(0 if index == mapped else None for index in range(3))
    assert assert_same(function, X, *args, outside=lambda f: jax.vmap(f, axes, (0, None))) == ["batch_norm"]


@pytest.mark.parametrize(
    "number",
    [
        lambda: jnp.int32(2**16) * jnp.int32(2**16 + 1),
        lambda: jnp.uint8(3) - jnp.uint8(5),
        lambda: (jnp.float32(1e5) * jnp.float32(1e5)).astype(np.int32),
        lambda: (jnp.int32(2**31 - 1) + 1 > 0) + 2,
    ],
    ids=["product", "difference", "saturated", "compared"],
)
def test_constants_wrap_as_they_do_in_jax(number):
    def function(x):
        return standardised(x, 0)[0] * number().astype(np.float32)

    assert_alike(jax.jit(jx.accelerate(function))(X), function(jnp.asarray(X)))


def twice(chain):
    def step(h, x):
        a = h @ KERNEL + x
        return chain(a) * chain(a), None

    return lambda xs: lax.scan(step, X, xs)[0]


def test_two_long_equal_chains_take_no_time():
    chain = functools.partial(functools.reduce, lambda a, _: jax.nn.relu(a) + jnp.tanh(a), range(28))
    assert "no cell" in reasons(twice(chain), XS)


def test_a_cell_of_many_gates_takes_no_time():
    def step(state, x):
        gates = [(jax.nn.sigmoid(a), jnp.tanh(a)) for a in (state[1] @ KERNEL + x + index for index in range(25))]
        return (sum(i * g for i, g in gates) + state[0], sum(o for o, _ in gates) * jnp.tanh(state[0])), None

    assert "no cell" in reasons(lambda xs: lax.scan(step, (X, X), xs), XS)


def as_a_rule(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvps(lambda tangent, value, x: tangent)
    return wrapped


def gram(x):
    """Small at both ends, and large in between."""
    y = functools.reduce(lambda y, _: jnp.sin(y), range(40), x[:, :, None] * x[:, None])
    return (y @ y).sum(1)


@pytest.mark.parametrize("wrap", [as_a_rule, jax.jit])
def test_large_intermediate_values_stay_in_their_loop(wrap):
    inner = wrap(gram)

    def function(xs):
        return lax.map(lambda x: functools.reduce(lambda x, _: inner(x), range(9), x) @ KERNEL, xs)

    shape = jax.ShapeDtypeStruct((64, 64, 128), np.float32)
    compiled = [jax.jit(one).lower(shape).compile() for one in (jx.accelerate(function), function)]
    ours, theirs = (one.memory_analysis().temp_size_in_bytes for one in compiled)
    assert ours < theirs + (80 << 20)


@contextlib.contextmanager
def switched_on(flag):
    jax.config.update(flag, True)
    try:
        yield
    finally:
        jax.config.update(flag, False)


def test_the_coming_checkpoint(kernels):
    with switched_on("jax_remat3"):
        assert assert_same(jax.checkpoint(lambda kernel, xs: layer(kernel, recurrent(kernel, xs))), KERNEL, XS) == [
            "rnn",
            "dense",
        ]


def test_the_coming_scan(kernels):
    def function(kernel, xs):
        known = lax.scan(lambda h, x: (jnp.tanh(h @ kernel + x), h), xs[0], xs)
        return known, lax.scan(lambda h, x: (jnp.sin(h @ kernel + 1) + x, h), xs[0], xs)

    kernel, xs = jnp.asarray(KERNEL), jnp.asarray(XS)
    expected = function(kernel, xs)
    with switched_on("jax_scan3"):
        assert_alike(jax.jit(jx.accelerate(function))(kernel, xs), expected)
        assert_alike(jx.accelerate(function)(kernel, xs), expected)
        assert found(jx.accelerate(function), kernel, xs) == ["rnn", "packed_product"]
        assert "sin" in reasons(function, kernel, xs)


def test_weakly_typed_operands_reach_the_kernels(kernels):
    def function(number):
        x, kernel = jnp.full((2, 32, 16, 16), number), jnp.full((32, 32, 3, 3), number / 64)
        y = lax.conv(x, kernel, (1, 1), "SAME")
        return (
            y,
            lax.reduce_window(y, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID"),
            jnp.tanh(y.reshape(128, 128) @ x.reshape(128, 128)),
        )

    number = jnp.asarray(0.25)
    assert only(found(jx.accelerate(function), number), "conv", "max_pool") == ["conv", "max_pool"]
    assert_alike(jx.accelerate(function)(number), jax.jit(function)(number))


def test_a_broadcast_mask_is_drawn_once(kernels):
    def function(x, key):
        return jnp.where(jax.random.bernoulli(key, 0.9, x.shape[1:]), x, 0)

    compiled = jax.jit(jx.accelerate(function)).lower(XS, jax.random.key(0)).compile()
    assert targets(compiled) == ["random_bits"] and " xor(" not in compiled.as_text()
    assert_alike(compiled(XS, jax.random.key(0)), function(XS, jax.random.key(0)))


def dropped(key, x):
    return x * jax.random.bernoulli(key, 0.5, x.shape)


def test_dropout_under_checkpoint(kernels):
    function = jax.checkpoint(functools.partial(dropped, jax.random.key(0)))
    assert assert_same(function, X) == ["random_bits"]
    assert_alike(jx.accelerate(function)(X), function(X))


def test_dropout_in_the_coming_scan(kernels):
    def function(keys, x):
        return lax.scan(lambda h, key: (jnp.sin(dropped(key, h) + x), None), x, keys)[0]

    operands = jax.random.split(jax.random.key(0), 3), jnp.asarray(X)
    expected = function(*operands)
    with switched_on("jax_scan3"):
        assert_alike(jx.accelerate(function)(*operands), expected)


def test_statistics_have_no_tangent_from_a_scale(kernels):
    def function(x, scale):
        return (x - x.mean(0)) * lax.rsqrt(x.var(0) + 1e-3) * scale, jnp.sqrt(x.var(0))

    def push_scale(function):
        return lambda x, scale: jax.jvp(functools.partial(function, x), [scale], [scale])

    def push_x_for_each_scale(function):
        def push(x, scale):
            return jax.jvp(lambda x: function(x, scale), [x], [x[::-1]])

        return lambda x, scale: jax.vmap(push, (None, 0), ((0, None),) * 2)(x, jnp.stack([scale, -scale]))

    constant_channel = X * (np.arange(X.shape[1]) > 0)
    for outside, x in (push_scale, constant_channel), (push_x_for_each_scale, X):
        assert_alike(jax.jit(outside(jx.accelerate(function)))(x, X[0]), outside(function)(x, X[0]), 1e-4)


def test_a_kernels_gradient_is_not_mapped_with_a_bias():
    def gradients(loss):
        return jax.jit(jax.vmap(jax.grad(loss), (None, 0), None))(KERNEL, KERNEL[:3])

    def loss(kernel, bias):
        return (X @ kernel + bias).sum()

    assert_alike(gradients(jx.accelerate(loss)), gradients(loss))


def test_a_rule_like_relus_that_moves_elements():
    function = jax.custom_jvp(jax.nn.relu.fun)
    function.defjvps(lambda t, _, x: lax.select(x > 0, lax.reshape(t, t.shape, (1, 0)), lax.full_like(t, 0)))
    assert_same(lambda x, kernel: function(x @ kernel + 1), X, KERNEL)
