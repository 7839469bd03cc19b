"""What is known of a value while tracing: that it is one number, or that it holds only 0 and 1."""

import dataclasses
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._rewrite.algebra.axes import RESHAPES, View, earliest
from jax_xsmm._rewrite.program.graph import Graph, Value, size_of

_FOLDED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(RESHAPES, operator.pos),
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "gt", "lt")},
    "sqrt": np.sqrt,
}


def constant(graph: Graph, value: Value, outer: Mapping[Value, float] | None = None, depth: int = 8) -> float | None:
    """The number that every element is, if that is known while tracing. `outer` has those of some inputs."""
    if not value.is_array or not _is_real(value):
        return None
    if value.known is not None:
        if isinstance(value.known, jax.core.Tracer) or not 0 < size_of(value.shape) <= 1 << 16:
            return None
        elements = np.asarray(value.known)
        return held(elements.flat[0], value.dtype) if (elements == elements.flat[0]).all() else None
    if (node := graph.makers.get(value)) is None:
        return (outer or {}).get(value)
    if not depth or not (node.name in _FOLDED or node.name == "convert_element_type"):
        return None
    operands = []
    for one in node.inputs:
        if (number := constant(graph, one, outer, depth - 1)) is None:
            return None
        operands.append(number)
    with np.errstate(all="ignore"):
        return held(_FOLDED.get(node.name, operator.pos)(*operands), value.dtype)


def held(exact: Any, dtype: Any) -> float | None:
    """The number as this type holds it. None if it would wrap, saturate or be flushed to zero."""
    with np.errstate(all="ignore"):
        number = float(np.asarray(float(exact)).astype(dtype))
    if jnp.issubdtype(dtype, jnp.floating):
        return None if 0 < abs(number) < float(jnp.finfo(dtype).tiny) else number
    return number if dtype == np.bool_ or number == exact and abs(number) < 2**53 else None


def _is_real(value: Value) -> bool:
    return any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))


@dataclasses.dataclass(frozen=True)
class Mask:
    """1 where a flag is `when`, and else 0."""

    flags: View
    when: bool = True

    @property
    def opposite(self) -> "Mask":
        return Mask(self.flags, not self.when)


def as_mask(graph: Graph, view: View, given: Collection[Value] = ()) -> Mask | None:
    """Such as `1 - done.astype(float)`. It must be made from booleans, or from inputs that are `given` to be 0 or 1."""
    view = earliest(graph, view)
    is_boolean = view.value.dtype == np.bool_
    if (node := graph.makers.get(view.value)) and node.inputs:
        is_opposite = node.name == "not" and is_boolean or node.name == "sub" and constant(graph, node.inputs[0]) == 1
        if is_opposite and (mask := as_mask(graph, view.on(node.inputs[-1]), given)):
            return mask.opposite
        if node.name == "convert_element_type" and not is_boolean:
            return as_mask(graph, view.on(node.inputs[0]), given)
        if node.name in (*RESHAPES, "rev", "slice") and as_mask(graph, View.whole(node.inputs[0]), given):
            return Mask(view)
        if node.name == "concatenate" and all(_holds_only_0_and_1(graph, one, given) for one in node.inputs):
            return Mask(view)
    return Mask(view) if is_boolean or view.value in given else None


def _holds_only_0_and_1(graph: Graph, value: Value, given: Collection[Value]) -> bool:
    return constant(graph, value) in (0, 1) or as_mask(graph, View.whole(value), given) is not None
