"""Any layer, of any shape, under any nest of vmaps and grad, against JAX's own batching of the reference in float64."""

import functools
from typing import NamedTuple

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from support import assert_close, normal, seeded, targets, wide

import jax_xsmm as jx

TOLERANCES = {"float32": 2e-5, "bfloat16": 3e-2}
SMOOTH = st.sampled_from([None, "tanh", "gelu"])  # Rounding can move a value across the kink of ReLU.
SIZES = st.sampled_from([3, 2, 1, 5, 17])
BATCHES = st.lists(st.sampled_from([2, 3, 1]), max_size=2).map(tuple)


class Layer(NamedTuple):
    name: str
    shapes: tuple  # Pairs of an argument's name and its shape.
    options: tuple
    gates: int = 0  # If the kernels are packed.

    def __call__(self, ops, arrays):
        arrays = dict(arrays)
        for name in arrays.keys() & {"kernel", "recurrent_kernel"} if self.gates and ops is jx else ():
            arrays[name] = jx.pack(arrays[name], gates=self.gates)
        if self.name == "lstm" and "initial_state" in arrays:
            arrays["initial_state"] = arrays["initial_state"], -arrays["initial_state"]
        if "statistics" in arrays:
            arrays["statistics"] = jx.Statistics(arrays["statistics"], 1 + abs(arrays["statistics"]))
        if "post_ops" in arrays:
            arrays["post_ops"] = ["tanh", ("mul", arrays["post_ops"])]
        results = getattr(ops, self.name)(**arrays, **dict(self.options))
        return results[0] if self.name == "batch_norm" else results


def some(choose, **shapes):
    return {name: shape for name, shape in shapes.items() if choose(st.booleans())}


def dense(choose):
    inputs, outputs = choose(SIZES), choose(SIZES)
    shapes = {"x": (*choose(BATCHES), inputs), "kernel": (inputs, outputs)} | some(choose, bias=(outputs,))
    return "dense", shapes, {"activation": choose(SMOOTH)}, choose(st.sampled_from([0, 1]))


def batch_norm(choose):
    shape = (choose(SIZES), *choose(BATCHES), choose(SIZES))
    axis = choose(st.integers(0, len(shape) - 1))
    channels, mask = (shape[axis],), tuple(choose(st.sampled_from([size, 1])) for size in shape)
    shapes = {"x": shape} | some(choose, scale=channels, bias=channels, residual=shape, mask=mask, statistics=channels)
    return "batch_norm", shapes, {"activation": choose(SMOOTH), "axis": axis, "epsilon": 1.0}, 0


def recurrent(choose):
    name, gates = choose(st.sampled_from([("lstm", 4), ("gru", 3), ("rnn", 1)]))
    batch, steps, inputs, hidden = choose(BATCHES), choose(st.integers(1, 4)), choose(SIZES), choose(SIZES)
    own_option = {"lstm": ["return_cells"], "gru": ["reset_after"], "rnn": []}[name]
    options = {option: choose(st.booleans()) for option in ["time_major", "reverse", *own_option]}
    sequence, width = (steps, *batch) if options["time_major"] else (*batch, steps), gates * hidden
    shapes = {"x": (*sequence, inputs), "kernel": (inputs, width), "recurrent_kernel": (hidden, width)}
    shapes |= some(choose, bias=(width,), initial_state=(*batch, hidden), lengths=batch, resets=sequence)
    own = {
        "lstm": {"peepholes": (3, hidden), "projection": (hidden, hidden)},
        "gru": {"attention": sequence},
        "rnn": {},
    }
    shapes |= some(choose, mask=sequence, **own[name])
    return name, shapes, options, choose(st.sampled_from([0, gates]))


def brgemm(choose):
    batch, m, k, n = (choose(SIZES) for _ in range(4))
    shapes = {"a": (batch, m, k), "b": (batch, k, n)}
    return "brgemm", shapes | some(choose, c=(m, n), alpha=(), bias=(n,), scale=(n,), post_ops=(m, 1)), {}, 0


class Program(NamedTuple):
    layer: Layer
    dtype: str
    maps: tuple  # Innermost first: the size, and pairs of a mapped argument and its axis.
    maps_inside_grad: int
    moving: tuple

    def arrays(self):
        shapes, rng = {name: list(shape) for name, shape in self.layer.shapes}, np.random.default_rng(0)
        for size, axes in self.maps:
            for name, axis in axes:
                shapes[name].insert(axis, size)
        special = {"lengths": lambda size: rng.integers(0, 5, size, np.int32)}
        special |= dict.fromkeys(["mask", "resets"], lambda size: np.asarray(rng.random(size) < 0.6))
        return {
            name: special[name](shape) if name in special else np.asarray(rng.normal(0, 0.3, shape), self.dtype)
            for name, shape in shapes.items()
        }

    def mapped(self, function, maps):
        for _, axes in maps:
            function = jax.vmap(function, ({name: dict(axes).get(name) for name, _ in self.layer.shapes},))
        return function

    def __call__(self, ops, arrays):
        inner = self.mapped(functools.partial(self.layer, ops), self.maps[: self.maps_inside_grad])

        def results_and_gradients(arrays):
            def loss(moving):
                results = ravel_pytree(inner(arrays | moving))[0]
                return jnp.sin(results + np.arange(results.size, dtype=np.float32) % 7).sum(), results

            gradients, results = jax.grad(loss, has_aux=True)({name: arrays[name] for name in self.moving})
            return results, ravel_pytree(gradients)[0]

        return self.mapped(results_and_gradients, self.maps[self.maps_inside_grad :])(arrays)


@st.composite
def programs(choose, kind, dtype):
    name, shapes, options, gates = kind(choose)
    ranks, maps = {name: len(shape) for name, shape in shapes.items()}, []
    for _ in range(choose(st.integers(1, 3))):
        names = choose(st.lists(st.sampled_from(list(shapes)), min_size=1, unique=True))
        axes = tuple((name, choose(st.integers(0, ranks[name]))) for name in names)
        maps.append((choose(st.sampled_from([2, 3, 1, 0])), axes))
        ranks |= {name: ranks[name] + 1 for name in names}
    floats = [name for name in shapes if name not in ("lengths", "mask", "resets")]
    # With the data's gradient among them, the gradients have a scale even where one of them cancels.
    moving = floats[0], *some(choose, **dict.fromkeys(floats[1:]))
    layer = Layer(name, tuple(shapes.items()), tuple(options.items()), gates)
    return Program(layer, dtype, tuple(maps), choose(st.integers(0, 3)), moving)


@functools.cache
def prepare(program):
    arrays = program.arrays()
    widened = {name: wide(array) if array.dtype == program.dtype else array for name, array in arrays.items()}
    with jax.enable_x64():
        expected = wide(jax.jit(functools.partial(program, jx.reference))(widened))
    return jax.jit(functools.partial(program, jx)).lower(arrays).compile(), arrays, expected


@pytest.mark.parametrize("kind", [dense, batch_norm, recurrent, brgemm])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.sampled(4)
def test_any_nest_of_vmap_and_grad(backend, kind, dtype):
    @seeded(examples=12)
    @hypothesis.given(programs(kind, dtype))
    def agrees(program):
        compiled, arrays, expected = prepare(program)
        assert targets(compiled) or not expected[0].size
        assert_close(compiled(arrays), expected, TOLERANCES[program.dtype])

    agrees()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("outputs, calls_in_groups", [(1, False), (3, False), (9, True)])
@pytest.mark.parametrize("bias_axis", [0, None])
def test_narrow_members_that_share_their_input_are_columns_of_one_layer(outputs, calls_in_groups, bias_axis):
    def step(ops, *arrays):
        layer = jax.vmap(functools.partial(ops.dense, activation="gelu"), (None, 2, bias_axis))
        return jax.value_and_grad(lambda *arrays: jnp.sin(layer(*arrays) + np.arange(outputs)).sum(), (0, 1, 2))(
            *arrays
        )

    arrays = normal(0, 14, 13), normal(1, 13, outputs, 5), normal(2, *[5][: bias_axis == 0], outputs)
    lowered = jax.jit(functools.partial(step, jx)).lower(*arrays)
    assert ("tensor<5x14x13xf32>" in lowered.as_text()) == calls_in_groups
    with jax.enable_x64():
        expected = jax.jit(functools.partial(step, jx.reference))(*wide(arrays))
    assert_close(lowered.compile()(*arrays), expected, TOLERANCES["float32"])
