"""The dense layer and its activations in float64 NumPy."""

import jax
import numpy as np
import scipy.special
from support import wide

F32, BF16 = "float32", "bfloat16"
KINKED = ["relu", "relu6", "hard_swish", "hard_sigmoid", "leaky_relu"]
NAMES = [*KINKED, "sigmoid", "tanh", "gelu", "silu", "elu", "softplus", "mish", "exact_gelu"]
FUNCTIONS = {name: getattr(jax.nn, name) for name in NAMES[:-1]} | {"exact_gelu": lambda z: jax.nn.gelu(z, False)}


def sigmoid(z):
    return np.exp(-np.logaddexp(0, -z))


def value_and_slope(name, z):
    """The activation and its derivative, in float64."""
    if name is None:
        return z, np.ones_like(z)
    if name == "relu":
        return np.maximum(z, 0), (z > 0).astype(np.float64)
    if name == "relu6":
        return np.clip(z, 0, 6), ((z > 0) & (z < 6)).astype(np.float64)
    if name in ("hard_sigmoid", "hard_swish"):
        gate, slope = np.divide(value_and_slope("relu6", z + 3), 6)
        return (gate, slope) if name == "hard_sigmoid" else (z * gate, gate + z * slope)
    if name == "leaky_relu":
        return np.where(z >= 0, z, 0.01 * z), np.where(z >= 0, 1, 0.01)
    if name == "elu":
        return np.maximum(z, 0) + np.expm1(np.minimum(z, 0)), np.exp(np.minimum(z, 0))
    if name == "softplus":
        return np.logaddexp(0, z), sigmoid(z)
    if name == "mish":
        gate, slope = value_and_slope("tanh", np.logaddexp(0, z))
        return z * gate, gate + z * slope * sigmoid(z)
    if name == "sigmoid":
        return sigmoid(z), sigmoid(z) * sigmoid(-z)
    if name == "tanh":
        return np.tanh(z), 1 - np.tanh(z) ** 2
    if name == "exact_gelu":
        cumulative = scipy.special.ndtr(z)
        return z * cumulative, cumulative + z * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
    # Both others are z * sigmoid(u). For gelu that is the tanh form, jax.nn.gelu's default.
    root = 2 * np.sqrt(2 / np.pi)
    u, du = (z, 1) if name == "silu" else (root * (z + 0.044715 * z**3), root * (1 + 3 * 0.044715 * z**2))
    return z * sigmoid(u), sigmoid(u) * (1 + z * du * sigmoid(-u))


def small_integers(seed, *shape, dtype=F32):
    """Sums of their products are exact in float32 in any order, so that results can be compared exactly."""
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(dtype)


def oracle(x, kernel, bias, cotangent, activation):
    """The result and the gradients of x, kernel and bias, in float64."""
    x, kernel, bias, cotangent = wide((x, kernel, bias, cotangent))
    y, slope = value_and_slope(activation, x @ kernel + (0 if bias is None else bias))
    dz, rows = cotangent * slope, tuple(range(x.ndim - 1))
    return y, (dz @ kernel.T, np.tensordot(x, dz, (rows, rows)), None if bias is None else dz.sum(rows))


def with_gradients(layer):
    def run(operands, cotangent):
        y, pull_back = jax.vjp(layer, *operands)
        return y, pull_back(cotangent)

    return jax.jit(run)
