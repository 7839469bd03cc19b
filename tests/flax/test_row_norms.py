"""Layer, RMS and group norm against Flax's own, for linen and nnx."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from rewrite.checks import assert_alike, derivatives, found, noise
from rewrite.test_libraries import KEY, filled

from jax_xsmm import linen as xnn
from jax_xsmm import nnx as xnnx

X, BF16 = noise(0, 2, 3, 4, 8), jnp.bfloat16
MASK = noise(1, *X.shape) > -1
LIBRARIES = {"linen": (xnn, nn), "nnx": (xnnx, nnx)}
libraries = pytest.mark.parametrize(("ours", "theirs"), LIBRARIES.values(), ids=LIBRARIES)

COMMON = {
    "plain": {},
    "epsilon": {"epsilon": 0.5, "use_fast_variance": False},
    "no scale": {"use_scale": False},
    "dtype": {"dtype": BF16, "x": X.astype(BF16)},
    "rounded result": {"dtype": BF16},
    "widened result": {"x": X.astype(BF16)},
    "integers": {"x": (X * 9).astype(np.int32)},
    "narrow sums": {"dtype": BF16, "x": X.astype(BF16), "force_float32_reductions": False},
    "axis_index_groups": {"axis_index_groups": [[0, 1]]},
    "param_dtype": {"param_dtype": BF16},
    "reduction_axes": {"reduction_axes": (2, 3)},
    "mask": {"mask": MASK},
    "axis_name": {"axis_name": "devices"},
}
OWN = {
    "LayerNorm": {"no bias": {"use_bias": False}, "feature_axes": {"reduction_axes": (1, 2, 3), "feature_axes": 3}},
    "RMSNorm": {"feature_axes": {"reduction_axes": 1, "feature_axes": -1}},
    "GroupNorm": {"no bias": {"use_bias": False}, "group_size": {"num_groups": None, "group_size": 2}},
}
QUICK = {
    "linen LayerNorm dtype": pytest.mark.smoke,
    "linen GroupNorm plain": (),
    "linen RMSNorm mask": (),
    "nnx RMSNorm widened result": (),
    "nnx GroupNorm group_size": pytest.mark.smoke,
    "nnx LayerNorm axis_name": (),
}


def layer(library, kind, x=X, mask=None, **options):
    """A function of the variables and the input, and variables for it."""
    options = ({"num_groups": 2} if kind == "GroupNorm" else {}) | options
    if library in (nn, xnn):
        module = getattr(library, kind)(**options)
        variables, apply = filled(module.clone(axis_name=None).init, KEY, x), module.apply
    else:
        graph, state = nnx.split(nnx.eval_shape(lambda: getattr(library, kind)(8, **options, rngs=nnx.Rngs(0))))
        variables, apply = (
            filled(lambda state: state, state),
            lambda state, x, mask: nnx.merge(graph, state)(x, mask=mask),
        )
    variables = jax.tree.map(lambda array: array.astype(options.get("param_dtype", "float32")), variables)
    function = functools.partial(apply, mask=mask)
    return jax.vmap(function, (None, 0), axis_name="devices") if "axis_name" in options else function, variables


@pytest.mark.parametrize(
    ("ours", "theirs", "kind", "options"),
    [
        pytest.param(
            *pair, kind, case, id=(name := f"{library} {kind} {label}"), marks=QUICK.get(name, pytest.mark.slow)
        )
        for library, pair in LIBRARIES.items()
        for kind, own in OWN.items()
        for label, case in (COMMON | own).items()
        if library == "linen" or label != "narrow sums"
    ],
)
def test_every_argument(ours, theirs, kind, options):
    (function, own), (stock, variables) = (layer(one, kind, **options) for one in (ours, theirs))
    assert jax.tree.structure(own) == jax.tree.structure(variables)
    x = options.get("x", X)
    tolerance = 3e-2 if BF16 in (x.dtype, options.get("dtype"), options.get("param_dtype")) else 2e-5
    assert_alike(*(derivatives(one, variables, x) for one in (function, stock)), tolerance)
    # A group norm converts integers twice, and nnx's repeats its statistics along another axis than the groups'.
    is_other = kind == "GroupNorm" and (x.dtype == np.int32 if ours is xnn else "reduction_axes" in options)
    assert len(found(function, variables, x)) == (options.keys().isdisjoint({"mask", "axis_name"}) and not is_other)


@libraries
@pytest.mark.parametrize("activation", ["silu", jax.nn.elu])
def test_an_activation_is_fused_or_applied_afterwards(ours, theirs, activation, kernels):
    (function, variables), (stock, _) = layer(ours, "GroupNorm", activation=activation), layer(theirs, "GroupNorm")
    expected = (jax.nn.silu if activation == "silu" else activation)(jax.jit(stock)(variables, X))
    assert_alike(jax.jit(function)(variables, X), expected)
    assert ("activation='silu'" in str(jax.make_jaxpr(function)(variables, X))) == (activation == "silu")


def test_both_accelerates_know_them():
    model = nn.Sequential([nn.LayerNorm(), nn.RMSNorm(), nn.GroupNorm(2)])
    variables, names = jax.eval_shape(xnn.accelerate(model.init), KEY, X), ["layer_norm", "rms_norm", "group_norm"]
    assert found(xnn.accelerate(model.apply), variables, X) == names
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.LayerNorm(8, rngs=rngs), nnx.RMSNorm(8, rngs=rngs), nnx.GroupNorm(8, 2, rngs=rngs))
    assert found(xnnx.accelerate(model), X) == names


def test_the_initial_values_are_flaxs():
    options = {"scale_init": nn.initializers.normal(), "bias_init": nn.initializers.normal()}
    assert_alike(*(jax.jit(library.LayerNorm(**options).init)(KEY, X) for library in (xnn, nn)), 0)


def test_a_subclass_may_record_its_parameters():
    class Recording(nn.LayerNorm):
        def param(self, name, *arguments):
            value = super().param(name, *arguments)
            self.sow("intermediates", f"{name}_sum", value.sum())
            return value

    variables, apply = (
        filled(nn.LayerNorm().init, KEY, X),
        functools.partial(Recording().apply, mutable="intermediates"),
    )
    assert_alike(*(jax.jit(one)(variables, X) for one in (xnn.accelerate(apply), apply)))
