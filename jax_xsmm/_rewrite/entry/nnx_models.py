"""nnx models as arguments. One may only be changed in the trace that made it, so the function is given copies.

What it does to them is then done to the originals. What it only reads is not written, and may be of an outer trace.
"""

import dataclasses
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_xsmm._rewrite.entry.arguments import Through, is_tracer

_TAG = "jax_xsmm"


@dataclasses.dataclass(frozen=True)
class _Node:
    """Stands for one of a list of modules and variables."""

    index: int


def _is_node(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")  # Whoever has a model has imported it.
    return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)


def _nodes_in(tree: Any) -> list[Any]:
    return list(filter(_is_node, jax.tree.leaves(tree, _is_node)))


def in_this_trace(argument: Any) -> Any:
    """An argument that a transformation has just rebuilt, with its models rebuilt once more."""
    if "flax.nnx" in sys.modules and any(map(is_tracer, jax.tree.leaves(_nodes_in(argument)))):
        return jax.tree.map(lambda leaf: leaf, argument)
    return argument


def _without(nodes: Sequence[Any], tree: Any) -> Any:
    places = {id(node): _Node(index) for index, node in enumerate(nodes)}
    return jax.tree.map(lambda leaf: places.get(id(leaf), leaf), tree, is_leaf=_is_node)


def _with(nodes: Sequence[Any], tree: Any) -> Any:
    return jax.tree.map(lambda leaf: nodes[leaf.index] if isinstance(leaf, _Node) else leaf, tree)


def _all_nodes(models: Sequence[Any]) -> list[Any]:
    from flax import nnx

    return [node for _, node in nnx.iter_graph(models, graph=True) if _is_node(node)]


def as_pytree(tree: Any) -> tuple[Any, Callable[[Any], Any]]:
    """With a function that rebuilds it. As pytrees themselves, models would lose what they share."""
    models = _nodes_in(tree)
    if not models or _has_hijax(_all_nodes(models)):
        return tree, lambda own: own
    from flax import nnx

    graph, state = nnx.split(models, graph=True)
    return (_without(models, tree), state), lambda own: _with(nnx.merge(graph, own[1]), own[0])


def _has_hijax(nodes: Sequence[Any]) -> bool:
    """JAX itself follows what happens to such a variable, and takes its model for a pytree."""
    return any(getattr(node, "hijax", False) is True for node in nodes)


class _Snapshot:
    """Equals a later one if the structure is equal, and the parts are the very same objects."""

    def __init__(self, structure: Any, parts: Sequence[Any]) -> None:
        self._structure, self._parts = structure, parts

    def __eq__(self, other: Any) -> bool:
        return [*map(id, self._parts)] == [*map(id, other._parts)] and self._structure == other._structure

    @classmethod
    def of_variable(cls, variable: Any) -> "_Snapshot":
        leaves, structure = jax.tree.flatten((variable.get_raw_value(), variable.get_metadata()))
        return cls(structure, leaves)

    @classmethod
    def of_model(cls, model: Any) -> "_Snapshot":
        """All but its variables' values."""
        from flax import nnx

        return cls(nnx.graphdef(model, graph=True), [part for _, part in nnx.iter_graph(model, graph=True)])


def _flattened(models: Sequence[Any]) -> Any:
    from flax import nnx

    with nnx.split_context(_TAG) as context:
        return context.flatten(models, with_paths=False)


def _unflattened(flat: Any, inner: bool) -> Any:
    from flax import nnx

    with nnx.merge_context(_TAG, inner) as context:
        return context.unflatten(*flat)


def _call_on_copies(given: Any) -> Any:
    """Gives the result, the variables that changed, and the models that changed otherwise or are new."""
    from flax import nnx

    call, flat = given
    models = _unflattened(flat, inner=True)
    nodes = _all_nodes(models)
    variables = {i: _Snapshot.of_variable(node) for i, node in enumerate(nodes) if isinstance(node, nnx.Variable)}
    snapshots = list(map(_Snapshot.of_model, models))
    fn, args, kwargs = _with(models, call)
    result = fn(*args, **kwargs)

    changed = {i: nodes[i] for i, before in variables.items() if _Snapshot.of_variable(nodes[i]) != before}
    new = _nodes_in(_without(nodes, result))
    reshaped = [model for model, before in zip(models, snapshots) if _Snapshot.of_model(model) != before]
    attached = set(map(id, _all_nodes(models))) if reshaped else set(map(id, nodes))
    reshaped += [node for node in nodes if id(node) not in attached and not isinstance(node, nnx.Variable)]
    return _without([*nodes, *new], result), changed, _flattened([*new, *reshaped])


def call_with_models(through: Through, fn: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """`fn(*args, **kwargs)`, where any of those may be an nnx model."""
    if isinstance(fn, types.MethodType) and _is_node(fn.__self__):
        fn, args = fn.__func__, (fn.__self__, *args)
    call = fn, args, kwargs
    nodes = _all_nodes(models := _nodes_in(call)) if "flax.nnx" in sys.modules else None
    if nodes is None or _has_hijax(nodes):
        return through(lambda call: call[0](*call[1], **call[2]), call)
    from flax import nnx

    with nnx.update_context(_TAG):
        result, changed, flat = through(_call_on_copies, (_without(models, call), _flattened(models)))
        for index, variable in changed.items():
            nodes[index].set_raw_value(variable.get_raw_value())  # Unlike the next line, it checks the trace.
            nodes[index].update_from_state(variable)
        return _with([*nodes, *_unflattened(flat, inner=False)], result)
