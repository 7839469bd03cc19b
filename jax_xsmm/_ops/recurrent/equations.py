"""The loop over time in plain JAX."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.activations import plus_bias
from jax_xsmm._core.arguments import Arrays, sum_type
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
        if "resets" in arrays:
            line = cls(layer, line.valid, line.read(arrays["resets"][..., None]))
        return line

    def time_first(self, sequence: jax.Array) -> jax.Array:
        return sequence if self.layer.time_major else jnp.moveaxis(sequence, -2, 0)

    def read(self, sequence: jax.Array) -> jax.Array:
        """One of the layer's sequences, without what its padding holds."""
        return _where(self.valid, self.time_first(sequence), jnp.zeros((), sequence.dtype))

    def in_order_taken(self, record: jax.Array) -> jax.Array:
        """Between the order of positions and that of the steps, in either direction."""
        if not self.layer.reverse or self.valid is None:
            return record[::-1] if self.layer.reverse else record
        positions = jax.lax.broadcasted_iota(np.int32, self.valid.shape, 0)
        mirrored = self.valid.sum(0, np.int32, keepdims=True) - 1 - positions
        return jnp.take_along_axis(record, jnp.where(self.valid, mirrored, positions), 0, mode="promise_in_bounds")

    def scan(self, step: Callable[[Any, Arrays], Step], initial: Arrays, inputs: Any, records: bool) -> Arrays:
        """Each state at every step (`h`, and `c` if asked for) and after the last (`final_h`, `final_c`)."""
        layer, cell = self.layer, self.layer.cell

        def body(state: Arrays, slices: Any) -> tuple[Arrays, Arrays]:
            own, valid, reset = slices
            before, after = (None, reset) if layer.reverse else (reset, None)
            new, recorded = step(own, {name: _where(valid, _cut(before, value), 0) for name, value in state.items()})
            shown = {name: new[name] for name in cell.outputs}
            shown |= {"record": jnp.concatenate(recorded, axis=-1)} if records else {}
            carry = {name: _where(valid, _cut(after, new[name]), state[name]) for name in new}
            return carry, {name: _where(valid, value, 0) for name, value in shown.items()}

        # Under shard_map, scan demands that the carry varies as a step's result does.
        wide = sum_type(layer.compute)
        zeros = jnp.zeros((*layer.batch, layer.recurrent_kernel.shape[0]), wide)
        zeros = vary_together([zeros, *jax.tree.leaves((layer, inputs))])[0]
        start = {name: zeros + initial.get(f"initial_{name}", zeros).astype(wide) for name in cell.states}
        final, shown = jax.lax.scan(body, start, (inputs, self.valid, self.resets), reverse=layer.reverse)
        outputs = {f"final_{name}": value for name, value in final.items()}
        for name in cell.outputs:
            outputs[name] = (shown[name] if layer.time_major else jnp.moveaxis(shown[name], 0, -2)).astype(
                layer.out_dtype
            )
        return outputs | ({"record": self.in_order_taken(shown["record"])} if records else {})


def _where(flags: jax.Array | None, value: jax.Array, otherwise: Any) -> jax.Array:
    return value if flags is None else jnp.where(flags, value, otherwise)


def _cut(resets: jax.Array | None, state: jax.Array) -> jax.Array:
    return state if resets is None else jnp.where(resets, 0, state)


def by_phase(layer: spec.Layer, weights: Any) -> list[Any]:
    """The columns of each phase's gates."""
    hidden = layer.recurrent_kernel.shape[0]
    spans = [slice(first * hidden, (first + gates) * hidden) for first, gates in layer.cell.phases]
    return [None if weights is None else weights[..., span] for span in spans]


def run(layer: spec.Layer, multiply: product.Multiply, records: bool) -> Arrays:
    line, arrays, cell, wide = Timeline.of(layer), layer.arrays, layer.cell, sum_type(layer.compute)
    x = line.read(arrays["x"])
    a = x.astype(wide) if layer.kernel is None else multiply(x, unpack(layer.kernel), layer.compute)
    a = plus_bias(a, arrays.get("bias"))
    # Widened outside the loop, so that their gradients are summed over time in the wide type.
    kernels = by_phase(layer, unpack(layer.recurrent_kernel).astype(wide))
    biases = by_phase(layer, arrays["recurrent_bias"].astype(wide) if "recurrent_bias" in arrays else None)

    def recur(h: jax.Array, phase: int) -> Gates:
        sums = plus_bias(multiply(h, kernels[phase], layer.compute), biases[phase])
        return jnp.split(sums, cell.phases[phase][1], axis=-1)

    return line.scan(lambda a, state: cell.step(jnp.split(a, cell.gates, axis=-1), recur, state), arrays, a, records)


def evaluate(layer: spec.Layer) -> Arrays:
    return run(layer, product.multiply, records=False)


lstm = public_function(spec.Functions(evaluate).lstm)
gru = public_function(spec.Functions(evaluate).gru)
rnn = public_function(spec.Functions(evaluate).rnn)
