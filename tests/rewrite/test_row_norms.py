"""Layer, RMS and group norm in many spellings, and near misses of them."""

import math
import random

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rewrite.checks import Program, assert_same, found, noise, only
from rewrite.layer_programs import OTHER_ACTIVATIONS
from rewrite.loop_programs import ACTIVATIONS, through_bfloat16
from rewrite.test_generated import seeds
from rewrite.test_libraries import KEY, cases, filled
from support import assert_close

import jax_xsmm as jx

NORMS = "layer_norm", "rms_norm", "group_norm"
X = noise(0, 2, 3, 4, 6)

# The shape of x, its shape while it is summed, the axes of the sums, and the shape of the parameters.
LAYOUTS = {
    "layer_norm": [
        ((6,), (6,), (0,), (6,)),
        ((4, 4), (4, 4), (1,), (4,)),
        ((2, 3, 4), (2, 3, 4), (1, 2), (3, 4)),
        ((2, 3, 4), (6, 4), (1,), (4,)),
        ((4, 4, 4), (4, 4, 4), (2,), (4, 1, 4)),
        ((4, 4, 2, 4), (4, 4, 2, 4), (3,), (4, 1, 4)),
        ((1, 3, 1, 5), (1, 3, 1, 5), (3,), (5,)),
    ],
    "group_norm": [
        ((3, 3, 9), (3, 3, 3, 3), (1, 3), (9,)),
        ((1, 2, 3, 8), (1, 2, 3, 2, 4), (1, 2, 4), (8,)),
        ((3, 9, 3), (3, 3, 3, 3), (2, 3), (9, 1)),
        ((4, 12), (4, 3, 4), (2,), (12,)),
    ],
}
MISSES = [
    "unbiased",
    "epsilon outside",
    "stopped variance",
    "uncentred",
    "variance of another",
    "round trip",
    "swapped",
]


def program(seed, miss=None):
    pick = random.Random(f"{seed} {miss}").choice
    name = pick([*LAYOUTS])
    shape, grouped, axes, parameters = LAYOUTS["group_norm"][0] if miss else pick(LAYOUTS[name])
    moments = pick(["squares", "offsets", "var"] + ["rms"] * (not miss))
    form, activation = pick(["rsqrt", "/", "repeated"]), pick([None, *ACTIVATIONS, "maximum"])
    gain, has_bias, has_residual = pick([None, "scale", "1 + scale"]), pick([False, True]), pick([False, False, True])
    shown = pick([(), ("mean", "variance"), ("normalised",)])
    dtype = jnp.dtype("float32" if miss or activation in ("relu", "maximum") else pick(["float32"] * 3 + ["bfloat16"]))
    out_dtype = pick([dtype, jnp.dtype("float32")])

    def function(x, scale, bias, residual):
        rows = x.reshape(grouped).astype(jnp.float32)
        source = {"variance of another": residual.reshape(grouped), "round trip": through_bfloat16(rows)}.get(
            miss, rows
        )
        mean = 0.0 if moments == "rms" else rows.mean(axes, keepdims=True)
        if moments == "var" or miss == "unbiased":
            variance = jnp.var(source, axes, keepdims=True, ddof=int(miss == "unbiased"))
        elif moments == "squares":
            variance = jnp.maximum(
                0, (source * source).mean(axes, keepdims=True) - source.mean(axes, keepdims=True) ** 2
            )
        else:
            variance = jnp.square(source if moments == "rms" else source - mean).mean(axes, keepdims=True)
        variance = jax.lax.stop_gradient(variance) if miss == "stopped variance" else variance
        variance = variance.swapaxes(0, 2) if miss == "swapped" else variance
        mean = 0.0 if miss == "uncentred" else mean
        if miss == "epsilon outside":
            y = (rows - mean) / (jnp.sqrt(variance) + 0.1)
        elif form == "repeated":
            mean_of_x, variance_of_x = (jnp.broadcast_to(one, grouped).reshape(shape) for one in (mean, variance))
            y = (x - mean_of_x.astype(jnp.float32)) * jax.lax.rsqrt(variance_of_x + 0.1)
        else:
            y = (
                (rows - mean) / jnp.sqrt(variance + 0.1)
                if form == "/"
                else (rows - mean) * jax.lax.rsqrt(variance + 0.1)
            )
        y = y.reshape(shape)
        y = y * (scale if gain == "scale" else 1 + scale) if gain else y
        normalised = (y + bias if has_bias else y).astype(out_dtype)
        y = (ACTIVATIONS | OTHER_ACTIVATIONS)[activation](normalised + residual if has_residual else normalised)
        parts = {"mean": mean, "variance": variance, "normalised": normalised}
        return y, [0.9 * jnp.float32(parts[part]) for part in shown]

    args = noise(0, *shape, dtype=dtype), noise(1, *parameters), noise(2, *parameters), noise(3, *shape, dtype=dtype)
    counts = dict.fromkeys(NORMS, 0) | ({} if miss else {"rms_norm" if moments == "rms" else name: 1})
    choices = shape, grouped, moments, form, activation, gain, has_bias, has_residual, shown, dtype, out_dtype
    return Program(choices, function, args, counts, tolerance=5e-5 if dtype == "float32" else 0.1)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", seeds(10, 150))
def test_spellings(seed):
    program(seed).check()


@pytest.mark.parametrize("miss", MISSES)
@pytest.mark.parametrize("seed", seeds(1, 5))
def test_near_misses(seed, miss):
    program(seed, miss).check()


def linen(module):
    return lambda: (module.apply, filled(module.init, KEY, X))


def haiku(make):
    model = hk.without_apply_rng(hk.transform(lambda x: make()(x)))
    return lambda: (model.apply, filled(model.init, KEY, X))


def equinox(make, maps):
    def apply(model, x):
        for _ in range(maps):
            model = jax.vmap(model)
        return model(x)

    return lambda: (apply, filled(make))


def critics(x):
    return nn.vmap(nn.LayerNorm, variable_axes={"params": 0}, split_rngs={"params": True})(x)


@cases(
    ["flax_group"],
    flax_layer=(linen(nn.LayerNorm()), "layer_norm"),
    flax_slow_variance=(linen(nn.LayerNorm(use_fast_variance=False, reduction_axes=(-2, -1))), "group_norm"),
    flax_channels_first=(linen(nn.LayerNorm(reduction_axes=1, feature_axes=1)), "layer_norm"),
    flax_rms=(linen(nn.RMSNorm()), "rms_norm"),
    flax_group=(linen(nn.GroupNorm(2)), "group_norm"),
    flax_ensemble=(linen(critics(1e-6)), "layer_norm"),
    haiku_layer=(haiku(lambda: hk.LayerNorm(-1, True, True)), "layer_norm"),
    haiku_rms=(haiku(lambda: hk.RMSNorm(-1)), "rms_norm"),
    haiku_group=(haiku(lambda: hk.GroupNorm(3)), "group_norm"),
    equinox_layer=(equinox(lambda: eqx.nn.LayerNorm(6), 3), "layer_norm"),
    equinox_rms=(equinox(lambda: eqx.nn.RMSNorm((4, 6)), 2), "rms_norm"),
    equinox_group=(equinox(lambda: eqx.nn.GroupNorm(2, 4), 2), "group_norm"),
    standardize=(lambda: (lambda scale, x: jax.nn.standardize(x) * scale, X[0, 0, 0]), "layer_norm"),
)
def test_libraries(case, runs):
    apply, variables = case[0]()

    def function(variables, x):
        return jax.nn.gelu(apply(variables, x))

    names = assert_same(function, variables, X) if runs else found(jx.accelerate(function), variables, X)
    assert names == [case[1]]
    program = str(jax.make_jaxpr(jx.accelerate(function))(variables, X))
    assert "activation='gelu'" in program and "reduce_sum" not in program


def test_the_variance_is_more_accurate_than_the_programs_own(kernels):
    y = jx.accelerate(nn.LayerNorm(use_scale=False, use_bias=False).apply)({}, np.float32([[1e4, 10001, 10002, 10003]]))
    assert_close(y, np.array([[-3, -1, 1, 3]]) / math.sqrt(5), 1e-5)


def test_a_mask_for_each_row_is_no_scale():
    def function(x, mask):
        return jax.nn.standardize(x) * mask

    assert only(assert_same(function, X, noise(1, 2, 3, 4, 1)), *NORMS) == ["layer_norm"]
