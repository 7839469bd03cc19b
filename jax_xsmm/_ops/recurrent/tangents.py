"""The layer's tangents from the record of its steps: a linear recurrence, with one product in each phase."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_xsmm._core.arguments import FLOAT32, Arrays, total
from jax_xsmm._ops.kernels.layouts import unpack
from jax_xsmm._ops.product import native as product
from jax_xsmm._ops.recurrent import spec
from jax_xsmm._ops.recurrent.cells import Gates, Step
from jax_xsmm._ops.recurrent.equations import Timeline, by_phase


def _entering_states(line: Timeline, outputs: jax.Array) -> jax.Array:
    """The `h` that each step started from."""
    h = line.read(outputs).astype(FLOAT32)
    initial = line.layer.arrays.get("initial_h", jnp.zeros(h.shape[1:], FLOAT32))[None]
    if not line.layer.reverse:
        entering = jnp.concatenate([initial, h])[:-1]
        entering = entering if line.resets is None else jnp.where(line.resets, 0, entering)
    else:
        leaving = h if line.resets is None else jnp.where(line.resets, 0, h)
        leaving = leaving if line.valid is None else jnp.where(line.valid, leaving, initial)
        entering = jnp.concatenate([leaving, initial])[1:]
    return entering if line.valid is None else jnp.where(line.valid, entering, 0)


def tangents(layer: spec.Layer, h: jax.Array, record: jax.Array, moving: Arrays, records: bool) -> Arrays:
    """The layer's kernels are plain arrays, as are their tangents among `moving`."""
    line, cell, compute = Timeline.of(layer), layer.cell, layer.compute
    record = line.in_order_taken(record)

    def share(dsums: jax.Array | None, dbias: jax.Array | None, columns: int) -> jax.Array:
        """A product's tangent plus its bias's, for all steps at once."""
        shape = *record.shape[:-1], columns
        terms = total(dsums, None if dbias is None else jnp.broadcast_to(dbias, shape))
        return jnp.zeros(shape, FLOAT32) if terms is None else terms

    da = line.read(moving["x"]) if "x" in moving else None
    if layer.kernel is not None:
        da = product.push((line.read(layer.arrays["x"]), unpack(layer.kernel)), (da, moving.get("kernel")), compute)
    da = share(da if da is None else da.astype(FLOAT32), moving.get("bias"), layer.recurrent_kernel.shape[1])
    states = cell.multiplied(jnp.split(record, cell.slots, axis=-1), _entering_states(line, h))
    kernels, dkernels, dbiases = (
        by_phase(layer, weights)
        for weights in (layer.recurrent_kernel, moving.get("recurrent_kernel"), moving.get("recurrent_bias"))
    )
    db = [
        share(product.push((state, kernel), (None, dkernel), compute), dbias, kernel.shape[1])
        for state, kernel, dkernel, dbias in zip(states, kernels, dkernels, dbiases)
    ]

    def step(inputs: Any, dstate: Arrays) -> Step:
        recorded, da, db = inputs

        def recur(dh: jax.Array, phase: int) -> Gates:
            return jnp.split(product.multiply(dh, kernels[phase], compute) + db[phase], cell.phases[phase][1], axis=-1)

        return cell.tangent(jnp.split(recorded, cell.slots, axis=-1), jnp.split(da, cell.gates, axis=-1), recur, dstate)

    return line.scan(step, moving, (record, da, db), records)
