"""Batch norm and its gradients in float64 NumPy, and seeded cases to hold against them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from support import targets, wide

import jax_xsmm as jx

ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: np.where(z.real > 0, z, 0),
    "sigmoid": lambda z: (1 + np.tanh(z / 2)) / 2,
    "tanh": np.tanh,
    "gelu": lambda z: z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))) / 2,
    "silu": lambda z: z * (1 + np.tanh(z / 2)) / 2,
}
# The last two split x along its first axis, which must then not be a channel axis.
MODES = ("together", "given", "statistics", "merged", "axis_name")
TRAINING_STEP = ["batch_gradient", "batch_gradient_sums", "batch_normalize", "batch_statistics"]

FLOAT32_ERROR = 1e-5
BFLOAT16_ROUNDING = 2**-8


class Case(NamedTuple):
    shape: tuple
    axis: int | tuple = -1
    mode: str = "together"
    fused: tuple = ("scale", "bias", "residual")
    activation: str | None = "relu"
    mask: tuple | None = None  # Its shape.
    dtype: str = "float32"
    epsilon: float = 1e-5

    @property
    def reduced(self):
        return tuple(np.delete(np.arange(len(self.shape)), np.array(self.axis, int)).tolist())

    @property
    def channels(self):
        return tuple(size for axis, size in enumerate(self.shape) if axis not in self.reduced)

    def __str__(self):
        return "-".join(str(field).replace(" ", "").replace("'", "") for field in self)


def draw(case):
    """The differentiable operands by name, and the mask. Every channel has a mean and a spread of its own."""
    random = np.random.default_rng(0)
    centre, spread = random.uniform(-2, 2, case.channels), random.uniform(0.5, 2, case.channels)
    x = np.expand_dims(centre, case.reduced) + np.expand_dims(spread, case.reduced) * random.normal(size=case.shape)
    operands = {
        "x": np.asarray(x).astype(case.dtype),
        "residual": random.normal(size=case.shape).astype(case.dtype),
        "scale": random.normal(size=case.channels).astype(np.float32),
        "bias": random.normal(size=case.channels).astype(np.float32),
        "mean": centre.astype(np.float32),
        "var": spread.astype(np.float32),
    }
    names = {"statistics": (), "given": (*case.fused, "mean", "var")}.get(case.mode, case.fused)
    mask = None if case.mask is None else np.asarray(random.random(case.mask) < 0.7)
    return {name: operands[name] for name in ("x", *names)}, mask


def apply(case, operands, mask=None, library=jx):
    """What `library` gives in the case's mode: `y`, `mean`, `var` and `count`, as far as that mode has them."""
    x, scale, bias, residual = (operands.get(name) for name in ("x", "scale", "bias", "residual"))

    def norm(x, residual, mask, **options):
        options |= {"activation": case.activation, "epsilon": case.epsilon, "axis": case.axis}
        return library.batch_norm(x, scale, bias, residual=residual, mask=mask, **options)

    def measure(x, mask):
        return library.batch_statistics(x, axis=case.axis, mask=mask)

    full_mask = None if mask is None else jnp.broadcast_to(mask, x.shape)
    match case.mode:
        case "together":
            y, statistics = norm(x, residual, mask)
        case "given":
            y, statistics = norm(x, residual, mask, statistics=jx.Statistics(operands["mean"], operands["var"]))
        case "statistics":
            y, statistics = None, measure(x, mask)
        case "merged":
            parts = [measure(x[rows], None if mask is None else full_mask[rows]) for rows in np.s_[:1, 1:]]
            y, statistics = norm(x, residual, mask, statistics=library.merge_statistics(parts))
        case "axis_name":
            examples = jax.tree.map(lambda array: array[:, None], (x, residual, full_mask))
            synchronised = functools.partial(norm, axis_name="examples")
            y, statistics = jax.vmap(synchronised, out_axes=(0, None), axis_name="examples")(*examples)
            y = y[:, 0]
    return {name: value for name, value in {"y": y, **statistics._asdict()}.items() if value is not None}


def forward(case, operands, mask=None):
    """What `apply` should give."""
    x = operands["x"]
    if case.mode == "given":
        results = {"mean": operands["mean"], "var": operands["var"]}
    else:
        counted = np.broadcast_to(True if mask is None else mask, x.shape)
        count = counted.sum(case.reduced)
        mean = np.where(counted, x, 0).sum(case.reduced) / np.maximum(count, 1)
        squares = np.where(counted, np.abs(x - np.expand_dims(mean, case.reduced)) ** 2, 0)
        results = {"mean": mean, "var": squares.sum(case.reduced) / np.maximum(count, 1), "count": count}
    if case.mode != "statistics":
        results["y"] = ACTIVATIONS[case.activation](_before_activation(case, operands, results))
    return results


def _before_activation(case, operands, results):
    def spread(per_channel):
        return np.expand_dims(np.broadcast_to(per_channel, case.channels), case.reduced)

    normalised = (operands["x"] - spread(results["mean"])) / np.sqrt(spread(results["var"]) + case.epsilon)
    return normalised * spread(operands.get("scale", 1)) + spread(operands.get("bias", 0)) + operands.get("residual", 0)


def backward(case, operands, mask, cotangents):
    """The gradient of each operand, given the cotangent of each result of `forward`."""
    results = forward(case, operands, mask)
    spread = functools.partial(np.expand_dims, axis=case.reduced)
    centred, inverse_deviation = operands["x"] - spread(results["mean"]), (results["var"] + case.epsilon) ** -0.5
    gain = operands.get("scale", 1) * inverse_deviation
    # A step along the imaginary axis gives the slope with no cancellation.
    slope = ACTIVATIONS[case.activation](_before_activation(case, operands, results) + 1e-30j).imag / 1e-30
    dz = cotangents.get("y", 0) * slope
    total, moment = dz.sum(case.reduced), (dz * centred).sum(case.reduced)
    gradients = {
        "x": dz * spread(gain),
        "residual": dz,
        "scale": moment * inverse_deviation,
        "bias": total,
        "mean": cotangents["mean"] - total * gain,
        "var": cotangents["var"] - moment * gain * inverse_deviation**2 / 2,
    }
    if case.mode != "given":
        share = (True if mask is None else mask) / spread(np.maximum(results["count"], 1))
        gradients["x"] += share * (spread(gradients["mean"]) + 2 * centred * spread(gradients["var"]))
    return {name: gradients[name] for name in operands}


def draw_cotangents(case, operands, mask):
    random = np.random.default_rng(1)
    results = forward(case, wide(operands), mask)
    # Scaled by the count, the statistics' cotangents weigh as much in x's gradient as that of y does.
    weight = np.maximum(results.get("count", 1), 1)
    cotangents = {name: weight * random.normal(size=case.channels) for name in results if name != "y"}
    cotangents = {name: np.asarray(value, np.float32) for name, value in cotangents.items()}
    if "y" in results:
        # At ReLU's kink a rounding error picks the slope, and either is right.
        at_kink = (case.activation == "relu") & (np.abs(_before_activation(case, wide(operands), results)) < 1e-4)
        cotangents["y"] = np.where(at_kink, 0, random.normal(size=case.shape)).astype(case.dtype)
    return cotangents


def step(case, operands, mask, cotangents, library=jx):
    results, pull_back = jax.vjp(lambda operands: apply(case, operands, mask, library), operands)
    return results, pull_back(cotangents)[0]


@functools.cache
def prepare(case, library=jx):
    """The compiled step, its arguments and the right answer. All backends share them."""
    operands, mask = draw(case)
    arguments = operands, mask, draw_cotangents(case, operands, mask)
    compiled = jax.jit(functools.partial(step, case, library=library)).lower(*arguments).compile()
    if library is jx and all(case.shape):
        assert targets(compiled), "no native kernel in the program"
    expected = forward(case, wide(operands), mask), backward(case, wide(operands), mask, wide(arguments[2]))
    return compiled, arguments, expected


def assert_agrees(case, actual, expected):
    """Holds results and gradients to their types, and to their rounding relative to the largest value or to 1."""
    for ours, theirs, is_gradient in zip(actual, expected, (False, True), strict=True):
        assert ours.keys() == theirs.keys()
        for name, value in ours.items():
            where = f"gradient of {name}" if is_gradient else name
            assert value.dtype == (case.dtype if name in ("x", "y", "residual") else "float32"), where
            assert value.shape == np.shape(theirs[name]), where
            # JAX itself adds up x's gradients through y and through the statistics, when they come from two calls.
            roundings = 0 if value.dtype == "float32" else 3 if name == "x" else 1
            tolerance = 0 if name == "count" else FLOAT32_ERROR + roundings * BFLOAT16_ROUNDING
            error = tolerance * np.abs(theirs[name]).max(initial=1)
            np.testing.assert_allclose(wide(value), theirs[name], rtol=0, atol=error, equal_nan=False, err_msg=where)


def check(case, library=jx):
    compiled, arguments, expected = prepare(case, library)
    assert_agrees(case, compiled(*arguments), expected)
