"""A matched cell's operands as arrays. Each is [time, *batch, ...], with 1 where it does not vary."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.arguments import FLOAT32, Arrays, Shape, cast, present, total
from jax_xsmm._rewrite.algebra.axes import View
from jax_xsmm._rewrite.algebra.constants import Mask
from jax_xsmm._rewrite.algebra.expand import Product, evaluate
from jax_xsmm._rewrite.algebra.polynomial import Polynomial
from jax_xsmm._rewrite.patterns.cell.algebra import DEPTH
from jax_xsmm._rewrite.patterns.cell.match import Match
from jax_xsmm._rewrite.program.graph import Value


def _joined(arrays: Sequence[jax.Array], axis: int) -> jax.Array:
    """Concatenated, and broadcast along the other axes."""
    axis %= arrays[0].ndim
    common = jnp.broadcast_shapes(*((*array.shape[:axis], 1, *array.shape[axis + 1 :]) for array in arrays))
    full = [jnp.broadcast_to(one, (*common[:axis], one.shape[axis], *common[axis + 1 :])) for one in arrays]
    dtype = functools.reduce(jnp.promote_types, (one.dtype for one in full))
    return jnp.concatenate([cast(one, dtype) for one in full], axis)


def _as_one(gates: Sequence[Polynomial], feature: int) -> Polynomial | None:
    """The gates' terms as wider terms, if they are neighbouring columns of the same arrays."""

    def widened(gate: Polynomial, index: int) -> Polynomial | None:
        result = Polynomial()
        for factor, atoms in gate:
            view = getattr(atoms[0], "kernel", atoms[0]) if len(atoms) == 1 else None
            columns = [part for part in view.parts if part.label == feature] if view else []
            if not view or len(columns) != 1 or columns[0].size != columns[0].full_size:
                return None
            width = len(gates) * columns[0].size
            start = columns[0].start - index * columns[0].size
            view = view.with_part(columns[0], columns[0]._replace(size=width, full_size=width, start=start))
            is_product = isinstance(atoms[0], Product)
            result += Polynomial.of(dataclasses.replace(atoms[0], kernel=view) if is_product else view) * factor
        return result

    wide = [widened(gate, index) for index, gate in enumerate(gates)]
    return wide[0] if len(set(wide)) == 1 else None


class Operands:
    def __init__(self, match: Match, length: int, arrays: dict[Value, jax.Array]) -> None:
        self._match, self._algebra, self._arrays = match, match.algebra, arrays
        self.sequence: Shape = (length, *(match.algebra.shape[axis] for axis in match.algebra.batch))
        self._inputs = match.operands("input")

        sums = [*self._inputs, *match.operands("recurrent"), match.projection]
        weights = [product.kernel for one in sums for product in one.atoms(Product)]
        weights += [
            view for one in match.operands("recurrent_bias") + match.operands("peephole") for view in one.atoms()
        ]
        # The axes of the batch that an ensemble's weights vary along.
        self.members = [axis for axis in match.algebra.batch if any(axis in view.labels for view in weights)]

    def weights(self, h_size: int) -> Arrays:
        """What is the same at every step, and in every row of a member."""
        match, lefts = self._match, self._lefts()
        blocks = [self._kernel([self._products_of(left, one) for one in self._inputs], left[1]) for left in lefts]
        own = {
            f"kernel_{gate}": self._kernel([self._products_of(left, self._inputs[gate])], left[1])
            for gate, left in enumerate(self._lefts_of_gates)
        }
        return own | present(
            kernel=_joined(blocks, -2) if blocks else None,
            recurrent_kernel=self._kernel(match.operands("recurrent"), h_size),
            projection=self._kernel([match.projection], self._algebra.hidden) if match.projection else None,
            peepholes=self._offsets(match.operands("peephole")),
            bias=self._offsets([one.where(self._is_bias) for one in self._inputs]),
            recurrent_bias=self._offsets(match.operands("recurrent_bias")),
        )

    def data(self) -> Arrays:
        """`x`, all that the gates multiply, side by side; and whatever else is `added` to them."""

        def read(left: View, size: int) -> jax.Array:
            x = self._read(left, self._algebra.feature)
            return jnp.broadcast_to(x, (*x.shape[:-1], size))

        xs = [read(*left) for left in self._lefts()]
        own = {f"x_{gate}": read(*left) for gate, left in enumerate(self._lefts_of_gates)}
        offsets = [one.where(lambda atom: isinstance(atom, View)) for one in self._inputs]
        added = self._offsets([one - one.where(self._is_bias) for one in offsets])
        if not xs and not own and added is None:
            added = jnp.zeros((len(self._inputs) * self._algebra.hidden,), FLOAT32)
        data = own | present(x=_joined(xs, -1) if xs else None, added=added)
        return {name: jnp.broadcast_to(one, (*self.sequence, one.shape[-1])) for name, one in data.items()}

    def attention(self) -> jax.Array | None:
        if not self._match.cell.attends:
            return None
        array = evaluate(self._match.operands("attention")[0], self._read, self._match.views())
        return jnp.broadcast_to(0.0 if array is None else array, self.sequence)

    def dropout(self, size: int) -> jax.Array | None:
        """With one step."""
        scales = self._match.dropouts
        if set(scales) == {Polynomial.of(1)}:
            return None
        order, shape = self._match.views(), (1, *self.sequence[1:], size)
        arrays = [evaluate(one, lambda view: self._read(view, self._algebra.feature), order) for one in scales]
        return jnp.stack(
            [jnp.broadcast_to(one, shape) for one in arrays[: 1 if len(set(scales)) == 1 else None] if one is not None],
            -2,
        )

    def factors_of(self, factor: Mask | View | None) -> jax.Array | None:
        return jnp.broadcast_to(cast(self._read(factor), FLOAT32), self.sequence) if isinstance(factor, View) else None

    def zeros_of(self, mask: Mask | View | None) -> jax.Array | None:
        """True where the mask is 0."""
        if not isinstance(mask, Mask):
            return None
        flags = cast(self._read(mask.flags), np.dtype(bool))
        return jnp.broadcast_to(~flags if mask.when else flags, self.sequence)

    def _is_bias(self, atom: Any) -> bool:
        is_fixed = isinstance(atom, View) and not self._algebra.loop.sources(atom.value)
        return is_fixed and set(atom.labels) <= {self._algebra.feature, *self.members}

    @functools.cached_property
    def _lefts_of_gates(self) -> list[tuple[View, int]]:
        """If each gate has an input of its own, as under Keras's dropout. One kernel for all would be mostly zeros."""
        lefts = [[(one.left, len(one.rows)) for one in own.atoms(Product)] for own in self._inputs]
        distinct = list(dict.fromkeys(own[0] for own in lefts if len(own) == 1))
        return distinct if len(distinct) == len(lefts) > 1 else []

    def _lefts(self) -> list[tuple[View, int]]:
        """Otherwise the inputs that are multiplied. Each comes with its number of features."""
        lefts = ((one.left, len(one.rows)) for own in self._inputs for one in own.atoms(Product))
        return [] if self._lefts_of_gates else list(dict.fromkeys(lefts))

    @staticmethod
    def _products_of(left: tuple[View, int], sums: Polynomial) -> Polynomial:
        return sums.filtered(
            lambda atoms: any(isinstance(one, Product) and (one.left, len(one.rows)) == left for one in atoms)
        )

    def _read(self, view: View, *last: int) -> jax.Array:
        array = view.read(self._arrays[view.value], [*self._algebra.batch, *last])
        return array if self._algebra.loop.sources(view.value) else array[None]

    def _by_gate(self, gates: Sequence[Polynomial], make: Callable[[Polynomial], Any], *rows: int) -> jax.Array:
        if wide := _as_one(gates, self._algebra.feature):
            return make(wide)
        zeros = jnp.zeros((*[1] * len(self.sequence), *rows, self._algebra.hidden), self._algebra.compute)
        return _joined([make(gate) if gate else zeros for gate in gates], -1)

    def _kernel(self, gates: Sequence[Polynomial], rows: int) -> jax.Array:
        def block(gate: Polynomial) -> jax.Array | None:
            terms = []
            for factor, (product,) in gate:
                weights = self._read(product.kernel, DEPTH, self._algebra.feature)
                weights = jax.lax.slice_in_dim(weights, product.rows.start, product.rows.stop, axis=-2)
                terms.append(weights if factor == 1 else weights * factor)
            return total(*terms)

        return self._by_gate(gates, block, rows)

    def _offsets(self, gates: Sequence[Polynomial]) -> jax.Array | None:
        algebra, order = self._algebra, self._match.views()

        def sums(gate: Polynomial) -> jax.Array:
            array = evaluate(gate, lambda view: self._read(view, algebra.feature), order)
            assert array is not None
            array = jax.lax.broadcast_to_rank(array, len(self.sequence) + 1)
            return array if array.shape[-1] != 1 else jnp.broadcast_to(array, (*array.shape[:-1], algebra.hidden))

        return self._by_gate(gates, sums) if any(gates) else None
