"""The loop over time in plain JAX."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.activations import plus_bias
from jax_xsmm._core.arguments import Arrays, only, sum_type
from jax_xsmm._core.operation import derivative
from jax_xsmm._core.public import public_function
from jax_xsmm._core.sharding import vary_together
from jax_xsmm._ops.kernels.layouts import unpack
from jax_xsmm._ops.product import equations as product
from jax_xsmm._ops.recurrent import spec
from jax_xsmm._ops.recurrent.cells import Gates, Step


@dataclasses.dataclass(frozen=True)
class Timeline:
    """Which rows take which steps. Time is the first axis here, and None stands for flags that are all the same."""

    layer: spec.Layer
    valid: jax.Array | None
    resets: jax.Array | None

    @classmethod
    def of(cls, layer: spec.Layer) -> "Timeline":
        line, arrays = cls(layer, None, None), layer.arrays
        if "lengths" in arrays:
            positions = jax.lax.broadcasted_iota(np.int32, (*line.time_first(arrays["x"]).shape[:-1], 1), 0)
            line = cls(layer, positions < arrays["lengths"][None, ..., None], None)
        mask, resets = (line.read(arrays[name][..., None]) if name in arrays else None for name in ("mask", "resets"))
        return cls(layer, line.valid if mask is None else mask, resets)

    def time_first(self, sequence: jax.Array) -> jax.Array:
        return sequence if self.layer.time_major else jnp.moveaxis(sequence, -2, 0)

    def read(self, sequence: jax.Array) -> jax.Array:
        """One of the layer's sequences, without what its padding holds."""
        return _where(self.valid, self.time_first(sequence), jnp.zeros((), sequence.dtype))

    def as_travelled(self, sequence: jax.Array) -> jax.Array:
        return sequence[::-1] if self.layer.reverse else sequence

    @property
    def _places(self) -> jax.Array | None:
        """Of each position among the steps, as travelled: those taken come first. None if they do anyway."""
        if self.valid is None or not (self.layer.reverse or "mask" in self.layer.arrays):
            return None
        valid = self.as_travelled(self.valid)
        return jnp.where(valid, valid.cumsum(0), valid.sum(0, keepdims=True) + (~valid).cumsum(0)) - 1

    def by_step(self, sequence: jax.Array) -> jax.Array:
        """From the order of positions to that of the steps."""
        travelled, places = self.as_travelled(sequence), self._places
        return travelled if places is None else _take(travelled, places.argsort(0))

    def by_position(self, steps: jax.Array) -> jax.Array:
        return self.as_travelled(steps if (places := self._places) is None else _take(steps, places))

    def own(self, arrays: Arrays) -> tuple[Arrays, Arrays]:
        """The peepholes, attention and factors among these, in the type of sums: what is fixed, and what has steps."""
        wide = sum_type(self.layer.compute)
        fixed = only(arrays, "peepholes", derivative("peepholes"))
        steps = only(arrays, "attention", "factors", *map(derivative, ("attention", "factors")))
        steps = {name: self.read(one[..., None]) for name, one in steps.items()}
        return jax.tree.map(lambda array: array.astype(wide), (fixed, steps))

    def scan(self, step: Callable[[Any, Arrays], Step], initial: Arrays, inputs: Any, records: bool) -> Arrays:
        """Each state at every step (`h`, and `c` if asked for) and after the last (`final_h`, `final_c`)."""
        layer, cell = self.layer, self.layer.cell

        def body(state: Arrays, slices: Any) -> tuple[Arrays, Arrays]:
            own, valid, reset = slices
            before, after = (None, reset) if layer.reverse else (reset, None)
            new, recorded = step(own, {name: _where(valid, _cut(before, value), 0) for name, value in state.items()})
            shown = {name: new[name] for name in cell.outputs}
            shown |= {"record": jnp.concatenate(recorded, axis=-1)} if records else {}
            skipped = {name: _cut(reset if "mask" in layer.arrays else None, state[name]) for name in new}
            carry = {name: _where(valid, _cut(after, new[name]), skipped[name]) for name in new}
            return carry, {name: _where(valid, value, 0) for name, value in shown.items()}

        # Under shard_map, scan demands that the carry varies as a step's result does.
        wide = sum_type(layer.compute)
        zeros = [jnp.zeros((*layer.batch, layer.size_of(name)), wide) for name in cell.states]
        zeros = vary_together([*zeros, *jax.tree.leaves((layer, initial, inputs))])
        start = {name: own + initial.get(f"initial_{name}", own).astype(wide) for name, own in zip(cell.states, zeros)}
        final, shown = jax.lax.scan(body, start, (inputs, self.valid, self.resets), reverse=layer.reverse)
        outputs = {f"final_{name}": value for name, value in final.items()}
        for name in cell.outputs:
            outputs[name] = (shown[name] if layer.time_major else jnp.moveaxis(shown[name], 0, -2)).astype(
                layer.out_dtype
            )
        return outputs | ({"record": self.by_step(shown["record"])} if records else {})


def _where(flags: jax.Array | None, value: jax.Array, otherwise: Any) -> jax.Array:
    return value if flags is None else jnp.where(flags, value, otherwise)


def _take(sequence: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take_along_axis(sequence, indices, 0, mode="promise_in_bounds")


def _cut(resets: jax.Array | None, state: jax.Array) -> jax.Array:
    return state if resets is None else jnp.where(resets, 0, state)


def by_phase(layer: spec.Layer, weights: Any) -> list[Any]:
    """The columns of each phase's gates."""
    hidden = layer.hidden
    spans = [slice(first * hidden, (first + gates) * hidden) for first, gates in layer.cell.phases]
    return [None if weights is None else weights[..., span] for span in spans]


def dropped_product(
    layer: spec.Layer,
    multiply: Callable[[jax.Array, jax.Array], jax.Array],
    h: jax.Array,
    kernel: jax.Array,
    phase: int,
    dropout: jax.Array | None,
) -> jax.Array:
    """`h` times a phase's weights, with each gate's dropout on it. `h` may have time in front."""
    if dropout is None:
        return multiply(h, kernel)
    first, gates = layer.cell.phases[phase]
    scales = (
        [dropout[..., gate, :] for gate in range(first, first + gates)]
        if dropout.shape[-2] > 1
        else [dropout[..., 0, :]]
    )
    kernels = jnp.split(kernel, len(scales), axis=-1)
    return jnp.concatenate(
        [multiply(h * jax.lax.broadcast_to_rank(one, h.ndim), own) for one, own in zip(scales, kernels)], -1
    )


def run(layer: spec.Layer, multiply: product.Multiply, records: bool) -> Arrays:
    line, arrays, cell, wide = Timeline.of(layer), layer.arrays, layer.cell, sum_type(layer.compute)
    x = line.read(arrays["x"])
    a = x.astype(wide) if layer.kernel is None else multiply(x, unpack(layer.kernel), layer.compute)
    a = plus_bias(a, arrays.get("bias"))
    # Widened outside the loop, so that their gradients are summed over time in the wide type.
    kernels = by_phase(layer, unpack(layer.recurrent_kernel).astype(wide))
    biases = by_phase(layer, arrays["recurrent_bias"].astype(wide) if "recurrent_bias" in arrays else None)

    def recur(h: jax.Array, phase: int) -> Gates:
        sums = dropped_product(
            layer, lambda x, w: multiply(x, w, layer.compute), h, kernels[phase], phase, arrays.get("dropout")
        )
        sums = plus_bias(sums, biases[phase])
        return jnp.split(sums, cell.phases[phase][1], axis=-1)

    projection = None if layer.projection is None else unpack(layer.projection).astype(wide)
    fixed, sequences = line.own(arrays)

    def step(inputs: Any, state: Arrays) -> Step:
        if "factors" in arrays:
            state = {name: value * inputs[1]["factors"] for name, value in state.items()}
        new, recorded = cell.step(jnp.split(inputs[0], cell.gates, axis=-1), recur, state | fixed | inputs[1])
        return new | ({} if projection is None else {"h": multiply(new["h"], projection, layer.compute)}), recorded

    return line.scan(step, arrays, (a, sequences), records)


def evaluate(layer: spec.Layer) -> Arrays:
    return run(layer, product.multiply, records=False)


lstm = public_function(spec.Functions(evaluate).lstm)
gru = public_function(spec.Functions(evaluate).gru)
rnn = public_function(spec.Functions(evaluate).rnn)
