"""Keeps the images of a channels-first program with channels last, from one layer to the next.

The kernels have channels last, so each layer is transposed in and out. XLA cancels two transpositions that meet, but
not across a residual sum or the sum of two cotangents. So the interpreter holds such values with their channels last,
and runs on them as they are whatever does not depend on the order of axes.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from jax_xsmm._rewrite.algebra.axes import IDENTITIES, View, in_result
from jax_xsmm._rewrite.algebra.expand import ARITHMETIC, FUNCTIONS
from jax_xsmm._rewrite.program.graph import Node, Value
from jax_xsmm._rewrite.program.rules import known_function

_IN_ANY_ORDER = ARITHMETIC | FUNCTIONS | {"add_any", "convert_element_type", "name", *IDENTITIES}
_REDUCTIONS = "reduce_sum", "reduce_max", "reduce_min"


def _is_elementwise_call(node: Node) -> bool:
    shapes = {value.shape for value in node.inputs + node.outputs}
    return node.name == "custom_jvp_call" and len(shapes - {()}) == 1 and bool(known_function(node.equation))


def _order(value: Value, channels: range) -> list[int]:
    return sorted(range(len(value.shape)), key=channels.__contains__)


def _in_order(array: Any, old: Sequence[int], new: Sequence[int]) -> Any:
    return array if old == new else jax.lax.transpose(array, [*map(old.index, new)])


def _channels_in_result(node: Node, channels: range) -> range:
    """Where a node that only moves elements puts them. A reshape may split or merge them, as a group norm's does."""
    if (view := in_result(View.whole(node.inputs[0]), node)) is None:
        return range(0)
    axes = view.axes(channels)
    return axes if all(part.label in channels for axis in axes for part in view.runs[axis]) else range(0)


class Environment:
    """The arrays of a graph's values."""

    def __init__(self) -> None:
        self._arrays: dict[Value, Any] = {}
        self._channels: dict[Value, range] = {}  # The axes that have been moved last.

    def read(self, value: Value, last: range = range(0)) -> Any:
        """Each reader gets a transposition of its own, so that cotangents are summed with channels last."""
        array = self._arrays[value] if value.known is None else value.known
        if not last and value not in self._channels:
            return array
        return _in_order(array, _order(value, self._channels.get(value, range(0))), _order(value, last))

    def write(self, value: Value, array: Any, channels: range = range(0)) -> None:
        if not channels or channels.stop == len(value.shape) or any(value.aval.sharding.spec):
            self._arrays[value] = array
        else:
            self._hold(value, jax.lax.transpose(array, _order(value, channels)), channels)

    def forget(self, values: Iterable[Value]) -> None:
        """Outside `jit`, that frees their memory."""
        for value in values:
            self._arrays.pop(value, None)

    def _hold(self, value: Value, array: Any, channels: range) -> None:
        self._arrays[value], self._channels[value] = array, channels

    def run_in_place(self, node: Node, bind: Callable[..., Sequence[jax.Array]]) -> bool:
        """Runs the node without moving its operands' channels back, if there are such and it can."""
        source = next((value for value in node.inputs if value in self._channels), None)
        if source is None or len(node.outputs) != 1 or node.has_effects or not node.outputs[0].is_array:
            return False
        (result,), channels, array = node.outputs, self._channels[source], self._arrays[source]
        if any(result.aval.sharding.spec):
            return False
        if node.name in _IN_ANY_ORDER:
            self._hold(result, bind([self.read(value, channels) for value in node.inputs])[0], channels)
        elif _is_elementwise_call(node) and result.shape == source.shape:
            # It was traced for one shape, but does not mind which element is where.
            operands = [jax.lax.reshape(self.read(value, channels), value.shape) for value in node.inputs]
            self._hold(result, bind(operands)[0].reshape(array.shape), channels)
        elif node.name in _REDUCTIONS:
            order, axes = _order(source, channels), node.params["axes"]
            (reduced,) = bind([array], axes=tuple(sorted(map(order.index, axes))))
            kept = [axis for axis in order if axis not in axes]
            self.write(result, _in_order(reduced, kept, sorted(kept)))
        elif source is not node.inputs[0] or not (later := _channels_in_result(node, channels)):
            return False
        elif node.name == "transpose":
            self.write(result, bind([self.read(source)])[0], later)
        else:
            self._hold(result, array.reshape([result.shape[axis] for axis in _order(result, later)]), later)
        return True
