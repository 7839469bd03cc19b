"""The layer's tangents from the record of its steps: a linear recurrence, with one product in each phase."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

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


class Shares(NamedTuple):
    """What the operands' tangents add to those of a step, for all steps at once, with time first. None is 0."""

    inputs: jax.Array  # To the inputs' products.
    recurrent: Sequence[jax.Array | None]  # To each phase's product.
    projected: jax.Array | None = None
    scaled: Arrays | None = None  # To the states that the factors multiply.


def _times(layer: spec.Layer, state: jax.Array, kernel: jax.Array, phase: int, dropout: jax.Array | None) -> jax.Array:
    multiply = functools.partial(product.multiply, compute=layer.compute)
    return dropped_product(layer, multiply, state, kernel, phase, dropout)


def shares_of(layer: spec.Layer, h: jax.Array, record: jax.Array, moving: Arrays) -> Shares:
    """The layer's kernels are plain arrays, as are their tangents among `moving`."""
    line, cell, compute = Timeline.of(layer), layer.cell, layer.compute
    slots = jnp.split(line.by_position(record), cell.slots, axis=-1)

    def at_each_step(dbias: jax.Array | None) -> jax.Array | None:
        return None if dbias is None else jnp.broadcast_to(dbias, (*record.shape[:-1], len(dbias)))

    da = line.read(moving["x"]) if "x" in moving else None
    if layer.kernel is not None:
        da = product.push((line.read(layer.arrays["x"]), unpack(layer.kernel)), (da, moving.get("kernel")), compute)
    da = total(da if da is None else da.astype(FLOAT32), at_each_step(moving.get("bias")))
    _, sequences = line.own(layer.arrays | {derivative(name): array for name, array in moving.items()})
    entering = {"h": _entering_states(line, "h", line.read(h))}
    if "factors" in moving and cell.has_c:
        entering["c"] = _entering_states(line, "c", Lstm.new_c(slots))
    states = cell.multiplied(slots, entering["h"] * sequences["factors"] if "factors" in sequences else entering["h"])
    kernels, dkernels, dbiases = (
        by_phase(layer, weights)
        for weights in (layer.recurrent_kernel, moving.get("recurrent_kernel"), moving.get("recurrent_bias"))
    )
    db = [
        total(
            None if dkernel is None else _times(layer, state, dkernel, phase, layer.arrays.get("dropout")),
            _times(layer, state, kernel, phase, moving["dropout"]) if "dropout" in moving else None,
            at_each_step(dbias),
        )
        for phase, (state, kernel, dkernel, dbias) in enumerate(zip(states, kernels, dkernels, dbiases))
    ]
    return Shares(
        jnp.zeros((*record.shape[:-1], layer.recurrent_kernel.shape[1]), FLOAT32) if da is None else da,
        db,
        product.multiply(Lstm.unprojected(slots), moving["projection"], compute) if "projection" in moving else None,
        {name: one * sequences["dfactors"] for name, one in entering.items()} if "factors" in moving else None,
    )


def as_inputs(layer: spec.Layer, record: jax.Array, shares: Shares) -> jax.Array:
    """The shares of both products as one of the inputs', which gives the same states. It is laid out like `x`."""
    sums = shares.inputs
    if any(own is not None for own in shares.recurrent):
        parts = [jnp.zeros_like(da) if db is None else db for da, db in zip(by_phase(layer, sums), shares.recurrent)]
        slots = jnp.split(Timeline.of(layer).by_position(record), layer.cell.slots, axis=-1)
        sums += layer.cell.gated(slots, jnp.concatenate(parts, axis=-1))
    return sums if layer.time_major else jnp.moveaxis(sums, 0, -2)


def step_through(layer: spec.Layer, record: jax.Array, shares: Shares, moving: Arrays, records: bool) -> Arrays:
    line, cell, kernels = Timeline.of(layer), layer.cell, by_phase(layer, layer.recurrent_kernel)
    fixed, sequences = line.own(layer.arrays | {derivative(name): array for name, array in moving.items()})

    def step(inputs: Any, dstate: Arrays) -> Step:
        recorded, (da, db, dprojected, scaled), own = inputs
        if "factors" in own:
            dstate = {name: value * own["factors"] for name, value in dstate.items()}
            dstate |= {name: dstate[name] + value for name, value in (scaled or {}).items()}

        def recur(dh: jax.Array, phase: int) -> Gates:
            sums = _times(layer, dh, kernels[phase], phase, layer.arrays.get("dropout"))
            return jnp.split(sums if db[phase] is None else sums + db[phase], cell.phases[phase][1], axis=-1)

        recorded, da = jnp.split(recorded, cell.slots, axis=-1), jnp.split(da, cell.gates, axis=-1)
        dnew, drecorded = cell.tangent(recorded, da, recur, dstate | fixed | own)
        if layer.projection is not None:
            dh = product.multiply(dnew["h"], unpack(layer.projection), layer.compute)
            dnew["h"] = dh if dprojected is None else dh + dprojected
        return dnew, drecorded

    return line.scan(step, moving, (line.by_position(record), shares, sequences), records)
