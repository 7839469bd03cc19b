"""Python values on their way through a trace: arrays are traced, and the rest passes as it is."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

# Calls a function of one pytree on that pytree, under some transformation.
Through = Callable[[Callable[[Any], Any], Any], Any]


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUMm"


def is_tracer(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _is_computed(leaf: Any) -> bool:
    return _is_array(leaf) or is_tracer(leaf)


def _taken_apart(tree: Any, is_taken: Callable[[Any], bool]) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """Some of the leaves, and a function that rebuilds the tree with others in their places."""
    structure: Any
    leaves, structure = jax.tree.flatten(tree)
    kept = {index: leaf for index, leaf in enumerate(leaves) if not is_taken(leaf)}

    def rebuilt(others: Sequence[Any]) -> Any:
        given = iter(others)
        return structure.unflatten([kept[i] if i in kept else next(given) for i in range(structure.num_leaves)])

    return [leaf for index, leaf in enumerate(leaves) if index not in kept], rebuilt


def traced(
    function: Callable[[Any], Any], argument: Any, is_output: Callable[[Any], bool] = _is_computed
) -> tuple[Any, list[Any], Callable[[Sequence[Any]], Any]]:
    """The jaxpr of this one call, its inputs, and a function from its outputs to the call's result."""
    arrays, with_arrays = _taken_apart(argument, _is_array)
    with_outputs = []

    # JAX caches a trace by its function, so this one must be new each time.
    def flat(*arrays: Any) -> list[Any]:
        outputs, rebuilt = _taken_apart(function(with_arrays(arrays)), is_output)
        with_outputs.append(rebuilt)
        return outputs

    return jax.make_jaxpr(flat)(*arrays), arrays, with_outputs[0]


def traced_closure(call: Callable[[], Any]) -> tuple[Any, Callable[[Sequence[Any]], Any]]:
    """Likewise, with no inputs. What is concrete stays so, on its way in and on its way out."""
    jaxpr, _, with_outputs = traced(lambda _: call(), None, is_tracer)
    return jaxpr, with_outputs
