"""What follows a product: `activation((product + shift) * scale + bias + residual) * gate`, in any spelling."""

import dataclasses
import math
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_xsmm._core import activations
from jax_xsmm._core.arguments import FLOAT32, Arrays, Shape, cast, present
from jax_xsmm._ops.product.epilogue import Epilogue
from jax_xsmm._rewrite.algebra.axes import Order, View, earliest, latest
from jax_xsmm._rewrite.algebra.constants import constant
from jax_xsmm._rewrite.patterns.activation import activation_after
from jax_xsmm._rewrite.program.graph import Node, Value
from jax_xsmm._rewrite.program.offers import Site

_LEAST_DIVISOR = 1e-30  # Whose reciprocal float32 holds with all its digits.
_MODERATE = 1e6  # Like a deviation's, a factor within this of 1 makes no sane scale overflow.


class _Step(NamedTuple):
    kind: str  # "scale", "bias", "residual" or "gate".
    view: View | None
    number: float = 1.0  # That the view is multiplied by, or that stands for it.
    divides: bool = False
    is_moderate: bool = False  # Whether it is such a number, or a deviation or its inverse.


@dataclasses.dataclass(frozen=True)
class Following:
    """The steps from a product to `result`, as the program takes them."""

    result: View
    steps: tuple[_Step, ...] = ()
    activation: activations.Fused = None

    @property
    def inputs(self) -> list[Value]:
        return [step.view.value for step in self.steps if step.view]

    def has(self, kind: str) -> bool:
        return any(step.kind == kind for step in self.steps)

    @property
    def spelling(self) -> Hashable:
        """All of it but which values it reads."""
        steps = [(kind, view and (view.value.aval, view.runs), *rest) for kind, view, *rest in self.steps]
        return self.result.value.aval, self.result.runs, self.activation, *steps

    def epilogue(self, arrays: Sequence[jax.Array], shape: Shape, columns: Sequence[int], order: Order) -> Epilogue:
        """From the inputs' arrays. The scale and bias get an axis for each of `columns`, and the others this order."""
        given, found = iter(arrays), dict[str, jax.Array]()
        for kind, view, number, divides, _ in self.steps:
            if view and kind in ("residual", "gate"):
                found[kind] = view.read(next(given), order)
                continue
            own = view.read(next(given), columns) if view else jnp.float32(number)
            own = jnp.broadcast_to(-own if view and number < 0 else own, [shape[label] for label in columns])
            found = _with_column_step(found, kind, 1 / cast(own, FLOAT32) if divides else own)
        return Epilogue(found, self.activation)


def _with_column_step(found: Arrays, kind: str, own: jax.Array) -> Arrays:
    """Several biases are one, and that before the scale is the shift. Two scales in a row are one."""
    if kind in found:
        pair = cast(found[kind], FLOAT32), cast(own, FLOAT32)
        return found | {kind: jnp.add(*pair) if kind == "bias" else jnp.multiply(*pair)}
    return found | {"bias": own} if kind == "bias" else present(shift=found.get("bias"), scale=own)


def what_follows(site: Site, product: View, columns: Collection[int]) -> Following:
    """As far as nothing else reads what is on the way. A scale or a bias varies along no other labels than `columns`.

    It ends at a value that is computed, not moved, since other patterns read values where they were computed.
    """
    found = Following(product)
    while True:
        view = latest(site.graph, found.result)
        if not found.activation:
            activation, result = activation_after(site.graph, view)
            if activation and result.value not in site.covered:
                found = Following(result, found.steps, activation)
                continue
        node = site.graph.only_reader(view.value)
        step = _step(site, view, node, columns) if node else None
        if not node or not step or not _may_follow(found, step):
            return found
        found = Following(view.on(node.outputs[0]), (*found.steps, step), found.activation)


def _step(site: Site, view: View, node: Node, columns: Collection[int]) -> _Step | None:
    """What a node does to the value that it reads."""
    if node.name not in ("add", "sub", "mul", "div") or node.inputs[0] is node.inputs[1]:
        return None
    is_first, (result,) = node.inputs[0] is view.value, node.outputs
    if result.shape != view.value.shape or result in site.covered or not is_first and node.name in ("sub", "div"):
        return None
    other, sign = earliest(site.graph, view.on(node.inputs[is_first])), -1 if node.name == "sub" else 1
    kind = "bias" if node.name in ("add", "sub") else "scale"
    if (number := constant(site.graph, other.value)) is not None:
        if node.name == "div":
            number = 1 / number if _LEAST_DIVISOR < abs(number) < 1 / _LEAST_DIVISOR else math.nan
        is_moderate = kind == "scale" and 1 / _MODERATE < abs(number) < _MODERATE
        return _Step(kind, None, sign * number, is_moderate=is_moderate) if math.isfinite(number) else None
    is_root = (
        kind == "scale"
        and (maker := site.graph.makers.get(other.value)) is not None
        and maker.name in ("sqrt", "rsqrt")
    )
    if (is_root or node.name != "div") and set(other.labels) <= set(columns):  # A root's reciprocal cannot overflow.
        return _Step(kind, other, sign, node.name == "div", is_root)
    if node.name in ("add", "mul") and other.size == view.size:
        return _Step("residual" if node.name == "add" else "gate", other)
    return None


def _may_follow(found: Following, step: _Step) -> bool:
    # Of two layers that are multiplied, the one with the activation takes the other: it has less to save then.
    if found.activation or step.kind == "gate":
        return bool(found.activation) and step.kind == "gate" and not found.has("gate")
    if step.kind == "bias":  # What is added and taken away again is there for its rounding.
        return step.number == 0 or _Step("bias", step.view, -step.number) not in found.steps
    if step.kind == "scale" and found.has("scale"):  # Their product could overflow where the program does not.
        first, *others = (one for one in found.steps if one.kind == "scale")
        return not others and first is found.steps[-1] and (first.is_moderate or step.is_moderate)
    return not found.has("residual")
