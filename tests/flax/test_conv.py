"""Convolutions and pools against Flax's own, for linen and nnx."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from rewrite.checks import assert_alike, compilations, derivatives, found, noise

import jax_xsmm as jx
from jax_xsmm import linen as xnn
from jax_xsmm import nnx as xnnx

BF16, KEY = jnp.bfloat16, jax.random.key(0)
LINE, IMAGE, VOLUME = (2, 9, 4), (2, 7, 6, 4), (2, 4, 5, 3, 4)
FEATURES, X = 8, noise(0, *IMAGE)
slow = pytest.mark.slow


def mask(*shape):
    return (noise(9, *shape) > 0).astype(np.float32)


def filled(shapes):
    leaves, tree = jax.tree.flatten(shapes)
    return tree.unflatten([noise(1 + i, *leaf.shape, dtype=leaf.dtype, scale=0.3) for i, leaf in enumerate(leaves)])


def assert_same(ours, theirs, *args, tolerance=2e-5):
    actual, expected = (derivatives(one, *args, forward=False) for one in (ours, theirs))
    for part in expected:
        assert_alike({part: actual[part]}, {part: expected[part]}, tolerance)


def layer(library, kind, shape, **options):
    """A function of the variables and the input, and variables for it."""
    options = {"kernel_size": (3, 2, 2)[: len(shape) - 2]} | options
    if library in (nn, xnn):
        module = getattr(library, kind)(FEATURES, **options)
        return module.apply, filled(jax.eval_shape(module.init, KEY, np.zeros(shape, np.float32)))
    constant = options.pop("mask", None)
    module = nnx.eval_shape(lambda: getattr(library, kind)(shape[-1], FEATURES, **options, rngs=nnx.Rngs(0)))
    graph, state = nnx.split(module)

    def function(state, x):
        module = nnx.merge(graph, state)
        module.mask = nnx.data(constant)
        return module(x)

    return function, filled(state)


CONV = {
    "plain": (IMAGE, {}),
    "integer window": (LINE, {"kernel_size": 4, "strides": None, "padding": 2}),
    "volume": (VOLUME, {"strides": (1, 2, 1), "padding": "VALID"}),
    "strides": (IMAGE, {"strides": 2, "padding": "SAME_LOWER"}),
    "pairs": (IMAGE, {"padding": [(2, -1), 1]}),
    "circular": (IMAGE, {"padding": "CIRCULAR", "kernel_dilation": (2, 1), "strides": (1, 2)}),
    "reflected": (IMAGE, {"padding": "REFLECT"}),
    "causal": (LINE, {"padding": "CAUSAL", "kernel_dilation": 2}),
    "input dilation": (IMAGE, {"input_dilation": (2, 3), "padding": ((1, 2), (0, 1))}),
    "groups and mask": (IMAGE, {"feature_group_count": 2, "mask": mask(3, 2, 2, FEATURES)}),
    "depthwise": (IMAGE, {"feature_group_count": 4}),
    "no bias": (IMAGE, {"use_bias": False}),
    "no batch": (IMAGE[1:], {"kernel_size": (3, 3)}),
    "two batches": ((3, *LINE), {"kernel_size": (3,)}),
    "all ones": ((1, 1, 1, 1), {}),
    "highest": (IMAGE, {"precision": "highest"}),
    "dtype": (IMAGE, {"dtype": BF16}),
    "param_dtype": (IMAGE, {"param_dtype": BF16}),
}
TRANSPOSE = {
    "plain": (IMAGE, {}),
    "strides": (IMAGE, {"strides": (2, 3)}),
    "valid": (LINE, {"strides": (4,), "padding": "VALID", "kernel_dilation": (2,)}),
    "volume": (VOLUME, {"strides": (2, 1, 2)}),
    "pairs": (IMAGE, {"strides": (2, 2), "padding": ((0, 3), (1, 0))}),
    "circular": (IMAGE, {"strides": (2, 1), "padding": "CIRCULAR"}),
    "circular and transposed": (IMAGE, {"strides": (2, 2), "padding": "CIRCULAR", "transpose_kernel": True}),
    "transposed mask": (IMAGE, {"strides": (2, 2), "transpose_kernel": True, "mask": mask(3, 2, FEATURES, 4)}),
    "no bias": (IMAGE, {"use_bias": False}),
    "no batch": (IMAGE[1:], {"kernel_size": (3, 3), "strides": (2, 2)}),
    "two batches": ((3, *LINE), {"kernel_size": (3,), "strides": (2,)}),
    "dtype": (IMAGE, {"strides": (2, 2), "dtype": BF16}),
}
QUICK = {
    "linen Conv circular": pytest.mark.smoke,
    "linen Conv groups and mask": (),
    "linen ConvTranspose circular and transposed": (),
    "nnx Conv causal": (),
    "nnx Conv dtype": (),
    "nnx ConvTranspose strides": pytest.mark.smoke,
}
LIBRARIES = {"linen": (xnn, nn), "nnx": (xnnx, nnx)}
libraries = pytest.mark.parametrize(("ours", "theirs"), LIBRARIES.values(), ids=LIBRARIES)


@pytest.mark.parametrize(
    ("ours", "theirs", "kind", "shape", "options"),
    [
        pytest.param(*pair, kind, *case, id=(name := f"{library} {kind} {label}"), marks=QUICK.get(name, slow))
        for library, pair in LIBRARIES.items()
        for kind, cases in (("Conv", CONV), ("ConvTranspose", TRANSPOSE))
        for label, case in cases.items()
    ],
)
def test_every_argument(ours, theirs, kind, shape, options, kernels):
    (function, own), (stock, variables) = (layer(one, kind, shape, **options) for one in (ours, theirs))
    assert jax.tree.structure(own) == jax.tree.structure(variables)
    x, tolerance = noise(0, *shape), 0.02 if BF16 in (options.get("dtype"), options.get("param_dtype")) else 2e-5
    assert found(function, variables, x) == ["conv"]
    assert_same(function, stock, variables, x, tolerance=tolerance)


@libraries
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_sums_wider_than_the_operands(ours, theirs, kind):
    """Flax cannot differentiate these, and linen's Conv has no such argument."""
    wide = {} if (theirs, kind) == (nn, "Conv") else {"preferred_element_type": jnp.float32}
    (function, _), (stock, variables) = (layer(one, kind, IMAGE, dtype=BF16, **wide) for one in (ours, theirs))
    assert found(function, variables, X) == ["conv"]
    assert_alike(jax.jit(function)(variables, X), jax.jit(stock)(variables, X), 2e-5 if wide else 0.02)


@slow
@libraries
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_initial_values(ours, theirs, kind):
    def variables(library):
        options = {"kernel_size": (3, 2), "bias_init": nn.initializers.normal()}
        if library in (nn, xnn):
            return getattr(library, kind)(FEATURES, **options).init(KEY, X)
        return nnx.state(getattr(library, kind)(4, FEATURES, **options, rngs=nnx.Rngs(0)))

    assert_alike(variables(ours), variables(theirs), 0)


@pytest.mark.parametrize(
    ("ours", "theirs", "kind", "activation", "shape"),
    [
        (xnn, nn, "Conv", "relu", IMAGE),
        (xnnx, nnx, "ConvTranspose", jax.nn.gelu, IMAGE[1:]),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                (xnn, nn, "ConvTranspose", "silu", (2, *IMAGE)),
                (xnn, nn, "Conv", jnp.sin, IMAGE),
                (xnnx, nnx, "Conv", "tanh", IMAGE),
                (xnnx, nnx, "Conv", "sigmoid", IMAGE[1:]),
            ]
        ),
    ],
)
def test_activation(ours, theirs, kind, activation, shape, kernels):
    function, _ = layer(ours, kind, shape, kernel_size=(3, 3), activation=activation)
    stock, variables = layer(theirs, kind, shape, kernel_size=(3, 3))
    after, x = getattr(jax.nn, activation) if isinstance(activation, str) else activation, noise(0, *shape)
    assert_same(function, lambda *args: after(stock(*args)), variables, x)
    is_fused = activation is not jnp.sin and len(shape) <= len(IMAGE)  # Flax splits the batch axes in between.
    assert not is_fused or f"'{after.__name__}')" in str(jax.make_jaxpr(function)(variables, x))


def halved(*args, **kwargs):
    return jax.lax.conv_general_dilated(*args, **kwargs) / 2


@libraries
@pytest.mark.parametrize(
    ("options", "reason"),
    [({"conv_general_dilated": halved}, "custom"), pytest.param({"dtype": jnp.float16}, "float16", marks=slow)],
)
def test_what_is_left_to_flax(ours, theirs, options, reason):
    function, _ = layer(ours, "Conv", IMAGE, **options, activation="relu")
    stock, variables = layer(theirs, "Conv", IMAGE, **options)
    (entry,) = jx.explain(function, variables, X)
    assert not entry.native and reason in entry.reason
    assert_alike(jax.jit(function)(variables, X), jax.jit(lambda *args: nn.relu(stock(*args)))(variables, X))


POOLS = {
    "halves": (IMAGE, (2, 2), (2, 2), "VALID"),
    "overlapping": (IMAGE, (3, 2), (2, 1), "SAME"),
    "no strides": (LINE, (3,), None, "SAME"),
    "pairs": (IMAGE, (3, 3), (2, 2), ((1, 2), (0, 1))),
    "rows": (IMAGE, (2, 1), (2, 1), "VALID"),
    "columns": (IMAGE, (1, 3), (1, 2), "SAME"),
    "volume": (VOLUME, (2, 1, 2), (1, 1, 2), "SAME"),
    "no batch": (IMAGE[1:], (2, 2), (2, 2), "SAME"),
    "two batches": ((3, *IMAGE), (2, 3), (2, 2), "SAME"),
}


@pytest.mark.parametrize(
    ("name", "options"), [("max_pool", {}), ("avg_pool", {}), ("avg_pool", {"count_include_pad": False})]
)
@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        *(pytest.param(one, np.float32, id=i, marks=() if i == "overlapping" else slow) for i, one in POOLS.items()),
        pytest.param(POOLS["pairs"], BF16, id="bfloat16", marks=slow),
    ],
)
def test_pools(name, options, case, dtype, kernels):
    shape, *arguments = case
    assert getattr(xnnx, name) is getattr(xnn, name)
    ours, theirs = (lambda x, one=one: getattr(one, name)(x, *arguments, **options) for one in (xnn, nn))
    x = noise(0, *shape, dtype=dtype)
    assert found(ours, x)[0] == name
    assert_same(ours, theirs, x, tolerance=0.02 if dtype is BF16 else 2e-5)


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.tanh(nn.ConvTranspose(4, (2, 2))(nn.Conv(4, (3, 3))(x))), None


SPLIT = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
LIFTED = {
    "plain": Step,
    "jit": nn.jit(Step),
    "remat": nn.remat(Step),
    "vmap": nn.vmap(Step, **SPLIT),
    "scan": nn.scan(Step, **SPLIT, length=2),
    "shared scan": nn.scan(Step, variable_broadcast="params", split_rngs={"params": False}, length=2),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name == "scan" else slow) for name in LIFTED])
def test_stock_linen_layers(name, kernels):
    model = LIFTED[name]()
    variables = filled(jax.eval_shape(xnn.accelerate(model.init), KEY, X, None))
    assert found(xnn.accelerate(model.apply), variables, X, None) == ["conv"] * 2
    assert_same(xnn.accelerate(model.apply), model.apply, variables, X, None)


@slow
def test_a_local_convolution_keeps_its_meaning():
    model = nn.ConvLocal(3, (2, 2))
    assert_same(xnn.accelerate(model.apply), model.apply, filled(jax.eval_shape(model.init, KEY, X)), X)


@slow
def test_stock_nnx_layers(kernels):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Conv(4, 5, (3, 3), rngs=rngs), nnx.ConvTranspose(5, 3, (2, 2), 2, rngs=rngs))
    twin, step = xnnx.accelerate(model), nnx.value_and_grad(lambda model: (model(X) ** 2).sum())
    assert found(lambda x: twin(x), X) == ["conv"] * 2
    assert_alike(twin(X), model(X))
    assert_alike(step(twin), nnx.jit(step)(model))
    assert_alike(nnx.jit(step)(twin), nnx.jit(step)(model))


@libraries
def test_a_second_eager_call_compiles_nothing(ours, theirs, kernels):
    function, variables = layer(ours, "Conv", IMAGE, activation="relu")
    stock, _ = layer(theirs, "Conv", IMAGE)

    def eager():
        return ours.avg_pool(ours.max_pool(function(variables, X), (2, 2)), (2, 2))

    expected = jax.jit(lambda *args: nn.avg_pool(nn.max_pool(nn.relu(stock(*args)), (2, 2)), (2, 2)))(variables, X)
    assert_alike(eager(), expected)
    with compilations() as events:
        eager()
    assert not events
