"""Runs a matched cell as an operation. Arrays here are [time, *batch, features], with 1 where they do not vary."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.arguments import BFLOAT16, FLOAT32, cast, only, present, total
from jax_xsmm._core.sharding import on_auto_axes, vary_together
from jax_xsmm._ops.dense.native import dense
from jax_xsmm._ops.recurrent import native
from jax_xsmm._rewrite.algebra import evaluate
from jax_xsmm._rewrite.graph import Value
from jax_xsmm._rewrite.layout import View
from jax_xsmm._rewrite.loops import Steps
from jax_xsmm._rewrite.patterns.cell.algebra import DEPTH, Keep, Product
from jax_xsmm._rewrite.patterns.cell.equations import Match
from jax_xsmm._rewrite.polynomial import Polynomial


def _joined(arrays: Sequence[jax.Array], axis: int) -> jax.Array:
    """Concatenated, and broadcast along the other axes."""
    axis %= arrays[0].ndim
    common = jnp.broadcast_shapes(*((*array.shape[:axis], 1, *array.shape[axis + 1 :]) for array in arrays))
    full = [jnp.broadcast_to(one, (*common[:axis], one.shape[axis], *common[axis + 1 :])) for one in arrays]
    dtype = functools.reduce(jnp.promote_types, (one.dtype for one in full))
    return jnp.concatenate([cast(one, dtype) for one in full], axis)


def _as_one(parts: Sequence[Polynomial]) -> Polynomial | None:
    """The gates' parts as one wider part, if they are neighbouring columns of the same arrays."""

    def moved(part: Polynomial, start: int, size: int) -> Polynomial | None:
        result = Polynomial()
        for factor, atoms in part:
            view = atoms[0].kernel if atoms and isinstance(atoms[0], Product) else atoms[0] if atoms else None
            if len(atoms) != 1 or view is None or view.window is None:
                return None
            window = dataclasses.replace(
                view.window, start=view.window.start - start * view.window.size, size=size * view.window.size
            )
            view = dataclasses.replace(view, window=window)
            result += (
                Polynomial.of(dataclasses.replace(atoms[0], kernel=view) if isinstance(atoms[0], Product) else view)
                * factor
            )
        return result

    wide = [moved(part, index, len(parts)) for index, part in enumerate(parts)]
    return wide[0] if len(set(wide)) == 1 else None


@dataclasses.dataclass(frozen=True)
class _Operands:
    match: Match
    steps: Steps
    arrays: dict[Value, jax.Array]

    @property
    def batch(self) -> list[int]:
        return [axis for axis in range(len(self.match.algebra.shape)) if axis != self.match.algebra.feature]

    def read(self, view: View, *last: int) -> jax.Array:
        array = view.read(self.arrays[view.value], [*self.batch, *last])
        return array if self.steps.loop.sources(view.value) else array[None]

    def _zeros(self, *shape: int) -> jax.Array:
        return jnp.zeros((1, *[1] * len(self.batch), *shape), self.match.algebra.compute)

    def _by_gate(self, parts: Sequence[Polynomial], make: Any, *rows: int) -> jax.Array:
        if wide := _as_one(parts):
            return make(wide)
        zeros = self._zeros(*rows, self.match.algebra.hidden)
        return _joined([make(part) if part else zeros for part in parts], -1)

    def kernel(self, parts: Sequence[Polynomial], rows: int) -> jax.Array:
        def block(part: Polynomial) -> jax.Array | None:
            terms = []
            for factor, (product,) in part:
                weights = self.read(product.kernel, DEPTH, self.match.algebra.feature)
                weights = jax.lax.slice_in_dim(weights, product.rows.start, product.rows.stop, axis=-2)
                terms.append(weights if factor == 1 else weights * factor)
            return total(*terms)

        return self._by_gate(parts, block, rows)

    def offsets(self, parts: Sequence[Polynomial]) -> jax.Array | None:
        algebra, order = self.match.algebra, self.match.views()

        def sums(part: Polynomial) -> jax.Array:
            array = evaluate(part, lambda view: self.read(view, algebra.feature), order)
            assert array is not None
            array = jax.lax.broadcast_to_rank(array, len(self.batch) + 2)
            return array if array.shape[-1] != 1 else jnp.broadcast_to(array, (*array.shape[:-1], algebra.hidden))

        return self._by_gate(parts, sums) if any(parts) else None

    def inputs(self) -> tuple[jax.Array, jax.Array] | tuple[None, None]:
        """All that the gates multiply, side by side, and one kernel for it."""
        sums = [gate.inputs for gate in self.match.cell.gates]
        lefts = dict.fromkeys((one.left, len(one.rows)) for own in sums for one in own.atoms(Product))
        if not lefts:
            return None, None

        def block(left: View, rows: int) -> jax.Array:
            return self.kernel([own.where(lambda one: (one.left, len(one.rows)) == (left, rows)) for own in sums], rows)

        def features(left: View, rows: int) -> jax.Array:
            array = self.read(left, self.match.algebra.feature)
            return jnp.broadcast_to(array, (*array.shape[:-1], rows))

        return _joined([features(*one) for one in lefts], -1), _joined([block(*one) for one in lefts], -2)

    def attention(self, shape: Sequence[int]) -> jax.Array | None:
        array = evaluate(self.match.cell.attention, self.read, self.match.views())
        return None if array is None else jnp.broadcast_to(array, shape)

    def cut(self, keep: Keep | None, shape: Sequence[int]) -> jax.Array | None:
        if keep is None:
            return None
        flags = cast(self.read(keep.flags), np.dtype(bool))
        return jnp.broadcast_to(~flags if keep.when else flags, shape)


def _repeated_where(skipped: jax.Array, initial: jax.Array, outputs: jax.Array, reverse: bool) -> jax.Array:
    def step(last: jax.Array, slices: Any) -> tuple[jax.Array, jax.Array]:
        return (jnp.where(slices[0][..., None], last, slices[1]),) * 2

    start, *_ = vary_together([cast(initial, outputs.dtype), outputs, skipped])
    return jax.lax.scan(step, start, (skipped, outputs), reverse=reverse)[1]


def _run(operands: _Operands, initial: Sequence[jax.Array]) -> tuple[list[jax.Array], ...]:
    """The new states at every step, the same as they are carried on, and the last that are."""
    match, steps, algebra = operands.match, operands.steps, operands.match.algebra
    sequence = (steps.length, *(algebra.shape[axis] for axis in operands.batch))

    # The operations reset a state before a step, or in reverse after it.
    before, after = operands.cut(match.before, sequence), operands.cut(match.after, sequence)
    never = jnp.zeros((1, *sequence[1:]), bool)
    own, other = (after, before) if steps.loop.reverse else (before, after)
    shifted = None if other is None else jnp.concatenate([never, other[:-1]])
    resets = own if shifted is None else shifted if own is None else own | shifted
    if steps.loop.reverse and before is not None:
        initial = [jnp.where(before[-1, ..., None], 0, state) for state in initial]

    def is_bias(view: View) -> bool:
        return not steps.loop.sources(view.value) and set(view.labels) <= {None, algebra.feature, *mapped_labels}

    kernels = [one.kernel for gate in match.cell.gates for one in (gate.recurrent + gate.inputs).atoms(Product)]
    kernels += [one for gate in match.cell.gates for one in gate.recurrent_offsets.atoms(View)]
    kernels += [one for peephole in match.cell.peepholes for one in peephole.atoms(View)]
    kernels += [one.kernel for one in match.cell.projection.atoms(Product)]
    mapped_labels = [axis for axis in operands.batch if any(axis in view.labels for view in kernels)]
    biases = [gate.offsets.where(is_bias) for gate in match.cell.gates]
    x, kernel = operands.inputs()
    added = operands.offsets([gate.offsets - bias for gate, bias in zip(match.cell.gates, biases)])
    if x is None and added is None:
        added = jnp.zeros((*sequence, len(match.cell.gates) * algebra.hidden), FLOAT32)
    data, h_size = {"x": x, "added": added}, initial[-1].shape[-1]
    skipped = operands.cut(match.taken, sequence)
    per_step = present(
        resets=resets, mask=None if skipped is None else ~skipped, attention=operands.attention(sequence)
    )
    weights: dict[str, Any] = {
        "kernel": kernel,
        "recurrent_kernel": operands.kernel([gate.recurrent for gate in match.cell.gates], h_size),
        "projection": operands.kernel([match.cell.projection], algebra.hidden) if match.cell.projection else None,
        "peepholes": operands.offsets(match.cell.peepholes),
        "bias": operands.offsets(biases),
        "recurrent_bias": operands.offsets([gate.recurrent_offsets for gate in match.cell.gates]),
    }
    narrow = all(
        view.value.dtype == BFLOAT16
        for views in [*match.results().values(), map(algebra.state, match.states)]
        for view in views
    )

    def layer(weights: dict[str, jax.Array], data: dict[str, jax.Array], states: Sequence[jax.Array]) -> Any:
        x, kernel = data.get("x"), weights.get("kernel")
        if "added" in data:
            projected = None if x is None else dense(x, weights["kernel"], dtype=algebra.compute, out_dtype=FLOAT32)
            x, kernel = total(projected, data["added"]), None
        options = (
            weights | match.cell.options | only(data, *per_step) | {"kernel": kernel, "reverse": steps.loop.reverse}
        )
        options |= {name: one.reshape(3, algebra.hidden) for name, one in only(weights, "peepholes").items()}
        options |= {"time_major": True, "dtype": algebra.compute, "out_dtype": BFLOAT16 if narrow else FLOAT32}
        operation = getattr(native, match.cell.function)
        if match.cell.function == "lstm":
            return operation(x, initial_state=tuple(states), return_cells=True, **options)
        outputs, final = operation(x, initial_state=states[0], **options)
        return (outputs,), (final,)

    # An ensemble's kernels vary along some of the batch's axes, which are mapped. The others are the layer's rows.
    mapped = [operands.batch.index(label) for label in mapped_labels]
    shared = [0, *(1 + axis for axis in range(len(operands.batch)) if axis not in mapped)]
    members = [sequence[1 + axis] for axis in mapped]
    weights = {name: jax.lax.squeeze(one, shared) for name, one in weights.items() if one is not None}
    weights = {name: jnp.broadcast_to(one, (*members, *one.shape[len(members) :])) for name, one in weights.items()}
    data = {name: jnp.broadcast_to(one, (*sequence, one.shape[-1])) for name, one in data.items() if one is not None}
    function: Any = layer
    for count, axis in reversed(list(enumerate(mapped))):
        function = jax.vmap(function, (0, 1 + axis - count, axis - count), (1 + axis - count, axis - count))
    outputs, final = function(weights, data | per_step, initial)
    if not steps.loop.reverse and after is not None:
        final = [jnp.where(after[-1, ..., None], 0, state) for state in final]
    carried = outputs if after is None else [jnp.where(after[..., None], 0, states) for states in outputs]
    if skipped is not None:
        carried = [_repeated_where(skipped, *pair, steps.loop.reverse) for pair in zip(initial, outputs)]
    return list(outputs), list(carried), list(final)


def run_cell(match: Match, steps: Steps) -> None:
    """Adds the cell's states to what is known of the loop."""
    algebra, values = match.algebra, list(dict.fromkeys(view.value for view in match.views()))
    order = [*(axis for axis in range(len(algebra.shape)) if axis != algebra.feature), algebra.feature]
    states = [algebra.state(carry) for carry in match.states]

    def function(operands: Any) -> Any:
        arrays, initial = operands
        return _run(
            _Operands(match, steps, dict(zip(values, arrays))),
            [view.read(one, order) for view, one in zip(states, initial)],
        )

    specs = [[carry.aval.sharding.spec[axis] for axis in order] for carry in match.states]
    outputs, carried, final = on_auto_axes(
        function,
        (steps.compute(values), [steps.initial[carry] for carry in match.states]),
        (*[[jax.P(None, *spec) for spec in specs]] * 2, [jax.P(*spec) for spec in specs]),
    )
    for state, views, new, passed, last in zip(states, match.results().values(), outputs, carried, final):
        following = algebra.state(steps.loop.next[state.value])
        steps.give([following.value], [following.written(passed, order)])
        steps.give([view.value for view in views], [view.written(new, order) for view in views])
        steps.solve(state.value, state.written(last, order))
