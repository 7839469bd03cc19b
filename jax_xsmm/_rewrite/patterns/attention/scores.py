"""From the scores of a softmax, back through masks, biases and scales to the product of queries and keys."""

import dataclasses
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from jax_xsmm._ops.attention.spec import Shutting
from jax_xsmm._rewrite.algebra.axes import View, earliest
from jax_xsmm._rewrite.algebra.choices import Choice, Conditions, as_choice, choice_of, joined
from jax_xsmm._rewrite.patterns.attention.weights import Weights, computed, selection
from jax_xsmm._rewrite.program.graph import Graph, Node
from jax_xsmm._rewrite.program.offers import Declined

_LONGEST = 10  # Steps between the product and the softmax.


class Term(NamedTuple):
    view: View
    factor: float


class _Step(NamedTuple):
    """A node on the way, and which of its operands leads on."""

    view: View
    node: Node
    operand: int


@dataclasses.dataclass
class Scores:
    """As `Scoring` has them. The product is also multiplied and divided by arrays that do not vary along the keys."""

    product: Node
    view: View  # Of the product.
    scale: float = 1.0
    multipliers: list[View] = dataclasses.field(default_factory=list)
    divisors: list[View] = dataclasses.field(default_factory=list)
    biases: list[Term] = dataclasses.field(default_factory=list)
    open: Conditions = ()
    fill: float = -math.inf
    shutting: Shutting = Shutting.REPLACES_SCORE


def _ways_back(graph: Graph, scores: View, most: int) -> Iterator[list[_Step]]:
    """Each ends at a product, or at what is in the way."""
    view, node = computed(graph, scores)
    if node is None or view.size != scores.size:
        return
    onward = {"add": (0, 1), "mul": (0, 1), "sub": (0,), "div": (0,), "select_n": (2, 1)}.get(node.name, ())
    if not onward or not most:
        yield [_Step(view, node, 0)]
    for index in onward if most else ():
        if index < len(node.inputs):
            yield from (
                [_Step(view, node, index), *rest] for rest in _ways_back(graph, view.on(node.inputs[index]), most - 1)
            )


def _way_back(graph: Graph, scores: View) -> list[_Step]:
    obstacles = []
    for way in _ways_back(graph, scores, _LONGEST):
        if way[-1].node.name == "dot_general":
            return way
        obstacles.append(way[-1].node.name)
    raise Declined(
        f"its scores come from {obstacles[0]}, not from a product" if obstacles else "its scores are no product"
    )


class _Mask(NamedTuple):
    conditions: Conditions
    fill: float
    outer_biases: int = 0  # That are added to its fill.
    term: Term | None = None  # If it is added.


def _settle_masks(scores: Scores, masks: list[_Mask]) -> None:
    """The operation has one mask. Others that are added become biases."""
    replacing = [mask for mask in masks if mask.term is None]
    if replacing:
        own = replacing
    elif all(mask.fill == -math.inf for mask in masks):
        own = masks
    else:  # A pair that two shut would get both fills.
        own = [max(masks, key=lambda mask: sum(one.flags.size for one in mask.conditions))]
    scores.biases += [mask.term for mask in masks if mask.term and all(mask is not one for one in own)]
    if not own:
        return
    scores.open, scores.fill = joined(*(mask.conditions for mask in own)), own[0].fill
    if any(mask.fill != scores.fill for mask in own):
        raise Declined("its masks have different fills")
    outer = {mask.outer_biases for mask in own}
    if not replacing:
        scores.shutting = Shutting.ADDS
    elif scores.fill != -math.inf and outer != {0}:
        if outer != {len(scores.biases)}:
            raise Declined("it adds biases both before and after a mask")
        scores.shutting = Shutting.REPLACES_PRODUCT


def _is_maximum(graph: Graph, view: View, of: View) -> bool:
    view, node = computed(graph, view)
    if node and node.name == "stop_gradient":
        return _is_maximum(graph, view.on(node.inputs[0]), of)
    return bool(
        node
        and node.name == "reduce_max"
        and computed(graph, View.whole(node.inputs[0]))[0].value is computed(graph, of)[0].value
    )


def _zeroes_what_is_shut(factor: Choice | None, masks: list[_Mask]) -> bool:
    """By the last mask, which is added."""
    return bool(masks and masks[-1].term and factor == (masks[-1].conditions, 1, 0))


def _replacing(scores: Scores, masks: list[_Mask], conditions: Conditions, fill: float) -> _Mask:
    return _Mask(conditions, fill, len(scores.biases) + sum(mask.term is not None for mask in masks))


def read_scores(graph: Graph, weights: Weights, keys: Collection[int]) -> Scores:
    *steps, last = _way_back(graph, weights.scores)
    scores, masks = Scores(last.node, last.view), [_Mask(weights.where, -math.inf)] * bool(weights.where)
    for view, node, index in steps:
        if node.name in ("add", "sub", "select_n") and (scores.multipliers or scores.divisors):
            raise Declined("an array scales its bias or its mask")
        if node.name == "select_n":
            if not (found := selection(graph, view, node)) or found[0].value is not node.inputs[index]:
                raise Declined("its mask's fill is no constant")
            masks.append(_replacing(scores, masks, found[1], found[2] * scores.scale))
            continue
        other = earliest(graph, view.on(node.inputs[1 - index]))
        choice = as_choice(graph, other)
        is_for_all_keys = not set(other.labels) & set(keys)
        if node.name == "sub" and is_for_all_keys and not masks and _is_maximum(graph, other, view.on(node.inputs[0])):
            continue  # It changes no weight.
        if node.name in ("add", "sub"):
            term = Term(other, scores.scale if node.name == "add" else -scores.scale)
            if (shut := choice_of(graph, other, 0)) and shut.outside * term.factor <= 0:
                masks += [_Mask(shut.conditions, shut.outside * term.factor, term=term)] * bool(shut.conditions)
            else:
                scores.biases.append(term)
        elif choice and not choice.conditions and 0 < abs(choice.inside) < math.inf:
            scores.scale *= choice.inside if node.name == "mul" else 1 / choice.inside
        elif (
            node.name == "mul"
            and not (scores.multipliers or scores.divisors)
            and _zeroes_what_is_shut(choice_of(graph, other, 1), masks)
        ):
            added = masks.pop()  # As in `scores * mask - 1e4 * (1 - mask)`.
            masks.append(_replacing(scores, masks, added.conditions, added.fill))
        elif not is_for_all_keys:
            raise Declined("its scores are scaled differently for each key")
        else:
            (scores.multipliers if node.name == "mul" else scores.divisors).append(other)
    _settle_masks(scores, masks)
    return scores
