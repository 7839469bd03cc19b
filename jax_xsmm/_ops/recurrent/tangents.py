"""The layer's tangents from the record of its steps: a linear recurrence, with one product in each phase."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_xsmm._core.arguments import FLOAT32, Arrays, total
from jax_xsmm._core.operation import derivative
from jax_xsmm._ops.kernels.layouts import unpack
from jax_xsmm._ops.product import native as product
from jax_xsmm._ops.recurrent import spec
from jax_xsmm._ops.recurrent.cells import Gates, Lstm, Step
from jax_xsmm._ops.recurrent.equations import Timeline, by_phase, dropped_product


def _entering_states(line: Timeline, name: str, outputs: jax.Array) -> jax.Array:
    """The state that each step started from, before its factor. The outputs have time first."""
    h = line.by_step(outputs.astype(FLOAT32))
    entering = jnp.concatenate([line.layer.arrays.get(f"initial_{name}", jnp.zeros(h.shape[1:], FLOAT32))[None], h])[
        :-1
    ]
    if line.resets is not None:
        # In reverse, a reset acts after its own step.
        resets = line.as_travelled(line.resets).astype(int)
        crossed = line.by_step(line.as_travelled(resets.cumsum(0) - resets if line.layer.reverse else resets.cumsum(0)))
        entering = jnp.where(crossed == jnp.concatenate([jnp.zeros_like(crossed[:1]), crossed[:-1]]), entering, 0)
    entering = line.by_position(entering)
    return entering if line.valid is None else jnp.where(line.valid, entering, 0)


def tangents(layer: spec.Layer, h: jax.Array, record: jax.Array, moving: Arrays, records: bool) -> Arrays:
    """The layer's kernels are plain arrays, as are their tangents among `moving`."""
    line, cell, compute = Timeline.of(layer), layer.cell, layer.compute
    record = line.by_position(record)

    def share(dsums: jax.Array | None, dbias: jax.Array | None, columns: int) -> jax.Array:
        """A product's tangent plus its bias's, for all steps at once."""
        shape = *record.shape[:-1], columns
        terms = total(dsums, None if dbias is None else jnp.broadcast_to(dbias, shape))
        return jnp.zeros(shape, FLOAT32) if terms is None else terms

    da = line.read(moving["x"]) if "x" in moving else None
    if layer.kernel is not None:
        da = product.push((line.read(layer.arrays["x"]), unpack(layer.kernel)), (da, moving.get("kernel")), compute)
    da = share(da if da is None else da.astype(FLOAT32), moving.get("bias"), layer.recurrent_kernel.shape[1])
    slots = jnp.split(record, cell.slots, axis=-1)
    fixed, sequences = line.own(layer.arrays | {derivative(name): array for name, array in moving.items()})
    entering = {"h": _entering_states(line, "h", line.read(h))}
    if "factors" in moving and cell.has_c:
        entering["c"] = _entering_states(line, "c", Lstm.new_c(slots))
    scaled = {name: one * sequences["dfactors"] for name, one in entering.items() if "factors" in moving}
    states = cell.multiplied(slots, entering["h"] * sequences["factors"] if "factors" in sequences else entering["h"])
    dropout = layer.arrays.get("dropout")

    def times(state: jax.Array, kernel: jax.Array | None, phase: int, dropout: jax.Array | None) -> jax.Array | None:
        multiply = functools.partial(product.multiply, compute=compute)
        return None if kernel is None else dropped_product(layer, multiply, state, kernel, phase, dropout)

    kernels, dkernels, dbiases = (
        by_phase(layer, weights)
        for weights in (layer.recurrent_kernel, moving.get("recurrent_kernel"), moving.get("recurrent_bias"))
    )
    db = [
        share(
            total(
                times(state, dkernel, phase, dropout),
                times(state, kernel, phase, moving["dropout"]) if "dropout" in moving else None,
            ),
            dbias,
            kernel.shape[1],
        )
        for phase, (state, kernel, dkernel, dbias) in enumerate(zip(states, kernels, dkernels, dbiases))
    ]
    dprojected = (
        product.multiply(Lstm.unprojected(slots), moving["projection"], compute) if "projection" in moving else None
    )

    def step(inputs: Any, dstate: Arrays) -> Step:
        recorded, da, db, dprojected, own, scaled = inputs
        if "factors" in own:
            dstate = {name: value * own["factors"] for name, value in dstate.items()}
            dstate |= {name: dstate[name] + value for name, value in scaled.items()}

        def recur(dh: jax.Array, phase: int) -> Gates:
            return jnp.split(times(dh, kernels[phase], phase, dropout) + db[phase], cell.phases[phase][1], axis=-1)

        recorded, da = jnp.split(recorded, cell.slots, axis=-1), jnp.split(da, cell.gates, axis=-1)
        dnew, drecorded = cell.tangent(recorded, da, recur, dstate | fixed | own)
        if layer.projection is not None:
            dh = product.multiply(dnew["h"], unpack(layer.projection), compute)
            dnew["h"] = dh if dprojected is None else dh + dprojected
        return dnew, drecorded

    return line.scan(step, moving, (record, da, db, dprojected, sequences, scaled), records)
