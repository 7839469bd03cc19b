"""One description of a recurrent call, from which come its arguments, its compiled program and its right answer."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from ops.recurrent import oracle as recurrent_oracle
from support import assert_close, normal, targets, wide

import jax_xsmm as jx

GATES = {"lstm": 4, "gru": 3, "rnn": 1}
CELLS = {
    "lstm": ("lstm", {}),
    "lstm_cells": ("lstm", {"return_cells": True, "forget_bias": 1.5}),
    "gru": ("gru", {}),
    "gru_reset_before": ("gru", {"reset_after": False}),
    "rnn": ("rnn", {}),
    **{f"rnn_{name}": ("rnn", {"activation": name}) for name in ("relu", "sigmoid", "gelu", "silu", None)},
}
MAIN_CELLS = ["lstm", "gru", "gru_reset_before", "rnn"]
BOTH_PASSES = ["recurrent_forward", "recurrent_backward"]

# The type of x, the type of the weights, and `dtype`.
PRECISIONS = {
    "float32": (jnp.float32, jnp.float32, None),
    "bfloat16": (jnp.bfloat16, jnp.bfloat16, None),
    "mixed": (jnp.float32, jnp.float32, jnp.bfloat16),
    "bfloat16_x": (jnp.bfloat16, jnp.float32, None),
    "bfloat16_weights": (jnp.float32, jnp.bfloat16, None),
}

# The oracle rounds the forward pass's operands too, so in bfloat16 it differs only where an `h` rounds the other way.
# The backward pass also rounds the gates and their gradients, at each step that a gradient travels.
BFLOAT16_ROUNDING = 2**-8
VALUE_TOLERANCE = {"float32": 1e-5, "bfloat16": 2 * BFLOAT16_ROUNDING}
GRADIENT_TOLERANCE = {"float32": 2e-5, "bfloat16": 5 * BFLOAT16_ROUNDING}


@dataclasses.dataclass(frozen=True)
class Case:
    cell: str = "lstm"
    precision: str = "float32"
    batch: tuple = (5,)
    steps: int = 6
    inputs: int = 7
    hidden: int = 19
    omitted: tuple = ()  # Of bias, recurrent_bias and initial_state.
    lengths: bool = False
    resets: bool = False
    reverse: bool = False
    time_major: bool = False
    mask: bool = False
    peepholes: bool = False
    attention: bool = False
    projected: int = 0

    def __str__(self):
        sizes = "x".join(
            map(str, (*self.batch, self.steps, self.inputs, self.hidden, *[self.projected][: self.projected]))
        )
        flags = [name for name, value in vars(self).items() if value is True]
        return "-".join([self.cell, self.precision, sizes, *flags, *(f"no_{name}" for name in self.omitted)])

    @property
    def kind(self):
        return CELLS[self.cell][0]

    @property
    def options(self):
        return CELLS[self.cell][1] | {"reverse": self.reverse, "time_major": self.time_major}

    @property
    def compute(self):
        x_type, weight_type, dtype = PRECISIONS[self.precision]
        return jnp.dtype(dtype or jnp.promote_types(x_type, weight_type))

    @property
    def positions(self):
        return (self.steps, *self.batch) if self.time_major else (*self.batch, self.steps)

    @property
    def sizes(self):
        """Of c and of h."""
        return self.hidden, self.projected or self.hidden

    def call(self, arrays, masks, module=jx, **options):
        function, dtype = getattr(module, self.kind), PRECISIONS[self.precision][2]
        return function(**arrays, **masks, **self.options, dtype=dtype, **options)

    def state(self, seed, dtype):
        c, h = (normal([seed, part], *self.batch, self.sizes[part], dtype=dtype, scale=0.5) for part in range(2))
        return (c, h) if self.kind == "lstm" else h

    def arrays(self, seed=0):
        """The differentiable arguments. The recurrence contracts, so that long sequences do not amplify rounding."""
        x_type, weight_type, _ = PRECISIONS[self.precision]
        width = GATES[self.kind] * self.hidden

        def weights(index, *shape, scale):
            return normal([seed, index], *shape, width, dtype=weight_type, scale=scale)

        arrays = {
            "x": normal([seed, 2], *self.positions, self.inputs, dtype=x_type),
            "kernel": weights(3, self.inputs, scale=max(self.inputs, 1) ** -0.5),
            "recurrent_kernel": weights(4, self.sizes[1], scale=0.6 * max(self.sizes[1], 4) ** -0.5),
            "bias": weights(5, scale=0.5),
            "initial_state": self.state(seed, x_type),
        }
        if self.kind == "gru":
            arrays["recurrent_bias"] = weights(6, scale=0.5)
        if self.peepholes:
            arrays["peepholes"] = normal([seed, 9], 3, self.hidden, dtype=weight_type, scale=0.5)
        if self.projected:
            arrays["projection"] = normal([seed, 10], *self.sizes, dtype=weight_type, scale=self.hidden**-0.5)
        if self.attention:
            arrays["attention"] = jax.nn.sigmoid(normal([seed, 11], *self.positions, dtype=x_type))
        return {name: array for name, array in arrays.items() if name not in self.omitted}

    def masks(self, seed=0):
        """Unsorted lengths, with a full row and an empty one if there is room, and about two resets a row."""
        random = np.random.default_rng(seed)
        lengths = random.integers(min(1, self.steps), self.steps + 1, self.batch, np.int32)
        if lengths.size > 2:
            lengths.flat[random.choice(lengths.size, 2, replace=False)] = 0, self.steps
        masks = {"lengths": lengths, "resets": random.random(self.positions) < 2 / (self.steps + 2)}
        # Padding on the left, and gaps.
        taken = (np.arange(self.steps) >= random.integers(0, self.steps // 2 + 1, (*self.batch, 1))) & (
            random.random((*self.batch, self.steps)) < 0.7
        )
        masks["mask"] = np.moveaxis(taken, -1, 0) if self.time_major else taken
        return {name: mask for name, mask in masks.items() if getattr(self, name)}

    def padding(self, masks):
        padding = np.arange(self.steps) >= np.expand_dims(masks.get("lengths", np.full(self.batch, self.steps)), -1)
        return (np.moveaxis(padding, -1, 0) if self.time_major else padding) | np.logical_not(masks.get("mask", True))

    def poisoned(self, sequence, masks):
        return jnp.asarray(np.where(self.padding(masks)[..., None], np.nan, wide(sequence)), sequence.dtype)

    def cotangents(self, masks, seed=0):
        """They have the types that the results must have, or the pullback refuses them."""
        c, h = (
            normal([seed, index], *self.positions, size, dtype=self.compute) for index, size in enumerate(self.sizes, 7)
        )
        c, h = self.poisoned(c, masks), self.poisoned(h, masks)
        state_type = jnp.float32 if "initial_state" in self.omitted else PRECISIONS[self.precision][0]
        return (c, h) if "return_cells" in self.options else h, self.state(seed + 1000, state_type)

    def arguments(self, masks=None, seed=0):
        """`(arrays, masks, cotangents)`, with NaN in all the padding."""
        arrays, masks = self.arrays(seed), self.masks(seed) if masks is None else masks
        if self.attention:
            arrays["attention"] = self.poisoned(arrays["attention"][..., None], masks)[..., 0]
        return arrays | {"x": self.poisoned(arrays["x"], masks)}, masks, self.cotangents(masks, seed)

    def oracle(self, arrays, masks):
        return recurrent_oracle.layer(self.kind, wide(arrays), **masks, **self.options, compute=self.compute)

    def expected(self, arrays, masks, cotangents):
        results, pullback = self.oracle(arrays, masks)
        return results, pullback(wide(cotangents))

    def assert_values(self, actual, expected):
        _assert_leaves(actual, expected, VALUE_TOLERANCE[self.compute.name])

    def assert_gradients(self, actual, expected):
        _assert_leaves(actual, expected, GRADIENT_TOLERANCE[self.compute.name])


def _assert_leaves(actual, expected, tolerance):
    """A bfloat16 leaf is allowed its own rounding as well."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected)):
        name = jax.tree_util.keystr(path)
        assert_close({name: ours}, {name: theirs}, tolerance + BFLOAT16_ROUNDING * (ours.dtype == jnp.bfloat16))


def types_of(tree):
    return jax.tree.map(lambda array: array.dtype, tree)


def with_gradients(function):
    """`function(arrays, masks)` as a function of cotangents too, which returns its results and the gradients."""

    def both_passes(arrays, masks, cotangents):
        results, pullback = jax.vjp(lambda arrays: function(arrays, masks), arrays)
        return results, pullback(cotangents)[0]

    return both_passes


def compile_native(function, *args, calls):
    """The compiled `function`, which must make exactly these native calls."""
    compiled = jax.jit(function).lower(*args).compile()
    assert targets(compiled) == calls
    return compiled


@functools.cache
def inference(case):
    return compile_native(case.call, case.arrays(), case.masks(), calls=["recurrent_forward"])


@functools.cache
def training(case):
    return compile_native(with_gradients(case.call), *case.arguments(), calls=BOTH_PASSES)


@functools.cache
def solved(case):
    arguments = case.arguments()
    return arguments, case.expected(*arguments)


def check(case, arguments=None):
    """Compares a call with the oracle: undifferentiated, differentiated, and in every gradient."""
    if arguments is None:
        arguments, (expected_results, expected_gradients) = solved(case)
    else:
        expected_results, expected_gradients = case.expected(*arguments)
    arrays, masks, cotangents = arguments
    results, gradients = training(case)(*arguments)
    for outputs, state in (results, inference(case)(arrays, masks)):
        assert types_of((outputs, state)) == types_of(cotangents)
        case.assert_values((outputs, state), expected_results)
        assert not any(sequence[case.padding(masks)].any() for sequence in jax.tree.leaves(wide(outputs)))
    assert types_of(gradients) == types_of(arrays)
    case.assert_gradients(gradients, expected_gradients)
    assert not wide(gradients["x"])[case.padding(masks)].any()
