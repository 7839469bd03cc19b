"""Follows a step's rows through the nodes that keep them apart. Every other axis gets the label of the features."""

from collections.abc import Sequence

from jax_xsmm._rewrite.algebra.axes import Part, Run, View, in_result
from jax_xsmm._rewrite.program.graph import Node, Value
from jax_xsmm._rewrite.program.rules import known_function

# Their values and derivatives are finite at any finite operand, which a skipped row is given in place of its own.
_TAME = "add", "sub", "mul", "neg", "tanh", "logistic", "select_n", "max", "min", "convert_element_type", "name"


def _with_features(value: Value, rows: Sequence[Run], feature: int) -> View:
    pairs = zip(rows, value.shape, strict=True)
    return View(value, tuple(run or (Part(feature, size, size),) * (size != 1) for run, size in pairs))


def _in_product(rows: Sequence[Run], side: int, node: Node) -> list[Run] | None:
    summed, batch = (axes[side] for axes in node.params["dimension_numbers"])
    own = [run for axis, run in enumerate(rows) if axis not in (*summed, *batch)]
    free: list[list[Run]] = [own, [()] * (len(node.outputs[0].shape) - len(own) - len(batch))]
    return (
        None if any(rows[axis] for axis in summed) else [*(rows[axis] for axis in batch), *free[side], *free[not side]]
    )


def in_same_rows(view: View, node: Node, feature: int) -> list[View] | None:
    """The results of a node that reads it, if each of their rows depends only on that row of it."""
    rows = [run if any(part.label != feature for part in run) else () for run in view.runs]
    if node.name == "dot_general" and node.inputs.count(view.value) == 1:
        runs = _in_product(rows, node.inputs.index(view.value), node)
        return None if runs is None else [_with_features(node.outputs[0], runs, feature)]
    if node.name in (*_TAME, "concatenate", "split", "slice") or known_function(node.equation):

        def keeps_rows(result: Value) -> bool:
            sizes = zip(rows, result.shape, view.value.shape)
            return len(result.shape) == len(rows) and all(new == old for run, new, old in sizes if run)

        return (
            [_with_features(one, rows, feature) for one in node.outputs] if all(map(keeps_rows, node.outputs)) else None
        )
    later = in_result(view, node)
    return [later] if later else None
