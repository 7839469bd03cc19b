"""A linear recurrence whose decay and drive are outer products, and that is read only through a product: Mamba's.

Labels are the state's axes, and time. The axis that the read-out sums over holds the states. Of the others, those that
nothing with states varies along, bar `a`, are the channels, and the rest are examples.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_xsmm._core.arguments import FLOAT32, Arrays, cast, present
from jax_xsmm._ops.selective_scan import native
from jax_xsmm._rewrite.algebra.axes import Part, Run, View, earliest, factors, in_result, latest
from jax_xsmm._rewrite.algebra.constants import as_mask
from jax_xsmm._rewrite.algebra.polynomial import Polynomial
from jax_xsmm._rewrite.patterns.linear.algebra import ONE, terms_of
from jax_xsmm._rewrite.program.graph import Graph, Node
from jax_xsmm._rewrite.program.loops import Loop
from jax_xsmm._rewrite.program.offers import Declined, Replacement, Site

_NOT_SELECTIVE = "it is no selective scan"


class Factor(NamedTuple):
    view: View
    is_inner: bool = False  # Whether it is a value of a loop's body, and so has no label for time.


class Readout(NamedTuple):
    """`result` is the sum of the state times `c` along the axis that is labelled `states`."""

    result: View
    c: View
    states: int


def uses_of(graph: Graph, view: View) -> Iterator[tuple[View, Node | None]]:
    """The nodes that read these elements, past those that only move them. None stands for being returned."""
    yield from [(view, None)] * graph.outputs.count(view.value)
    for node in filter(graph.live.__contains__, graph.readers[view.value]):
        later = in_result(view, node)
        yield from uses_of(graph, later) if later else [(view, node)]


def readout_by(graph: Graph, state: View, node: Node | None) -> Readout:
    if (
        node is None
        or node.inputs.count(state.value) != 1
        or any(one.dtype != FLOAT32 for one in node.inputs + node.outputs)
    ):
        raise Declined(_NOT_SELECTIVE)
    side = node.inputs.index(state.value)
    other = node.inputs[not side] if len(node.inputs) == 2 else state.value
    if node.name == "dot_general":
        summed, batch = node.params["dimension_numbers"]
        pairs = dict(zip(summed[not side] + batch[not side], summed[side] + batch[side]))
        if len(summed[side]) != 1 or any(size != 1 for axis, size in enumerate(other.shape) if axis not in pairs):
            raise Declined(_NOT_SELECTIVE)
        c = View(other, tuple(state.runs[pairs[axis]] if axis in pairs else () for axis in range(len(other.shape))))
        free: list[list[Run]] = [
            [run for axis, run in enumerate(state.runs) if axis not in pairs.values()],
            [()] * (len(other.shape) - len(pairs)),
        ]
        runs = [*(state.runs[axis] for axis in batch[side]), *free[side], *free[not side]]
        result, run = View(node.outputs[0], tuple(runs)), state.runs[summed[side][0]]
    elif node.name == "mul" and node.outputs[0].shape == state.value.shape:
        c, terms = state.on(other), latest(graph, state.on(node.outputs[0]))
        total = graph.only_reader(terms.value)
        if total is None or total.name != "reduce_sum" or len(total.params["axes"]) != 1:
            raise Declined(_NOT_SELECTIVE)
        (axis,) = total.params["axes"]
        result, run = View(total.outputs[0], terms.runs[:axis] + terms.runs[axis + 1 :]), terms.runs[axis]
    else:
        raise Declined(_NOT_SELECTIVE)
    if len(run) != 1 or run[0].size != run[0].full_size:
        raise Declined(_NOT_SELECTIVE)
    return Readout(result, c, run[0].label)


@dataclasses.dataclass(frozen=True)
class Origins:
    """Follows a product back to its factors, out of a loop's body too."""

    graph: Graph
    time: int
    loop: Loop | None = None

    def _graph_of(self, factor: Factor) -> Graph:
        return self.loop.body if self.loop and factor.is_inner else self.graph

    def earliest(self, factor: Factor) -> Factor:
        view, loop = earliest(self._graph_of(factor), factor.view), self.loop
        if not (loop and factor.is_inner and view.value in (*loop.consts, *loop.xs)):
            return Factor(view, factor.is_inner)
        steps = ((Part(self.time, loop.length, loop.length),) * (loop.length != 1),) * (view.value in loop.xs)
        return Factor(earliest(self.graph, View(loop.operands[loop.body.inputs.index(view.value)], steps + view.runs)))

    def maker(self, factor: Factor) -> Node | None:
        return self._graph_of(factor).makers.get(factor.view.value)

    def has_time(self, factor: Factor) -> bool:
        return (
            bool(self.loop.sources(factor.view.value))
            if self.loop and factor.is_inner
            else self.time in factor.view.labels
        )

    def factors(self, factor: Factor, states: int) -> Iterator[Factor]:
        """Only what varies with both time and the states is taken apart."""
        factor = self.earliest(factor)
        node, view = self.maker(factor), factor.view
        is_wide = states in view.labels and self.has_time(factor) and not view.is_slice
        if not node or not is_wide or any(one.dtype != FLOAT32 for one in node.inputs + node.outputs):
            yield factor
        elif node.name == "mul" or node.name == "dot_general" and not node.params["dimension_numbers"][0][0]:
            for one in map(view.on, node.inputs) if node.name == "mul" else factors(node, view, []):
                yield from self.factors(Factor(one, factor.is_inner), states)
        else:
            yield factor

    def as_reset(self, factor: Factor) -> tuple[Factor, bool] | None:
        """If it is 0 or 1: its flags, and the value of those at which it is 0."""
        mask = as_mask(self._graph_of(factor), factor.view)
        return (Factor(mask.flags, factor.is_inner), not mask.when) if mask else None


@dataclasses.dataclass(frozen=True)
class Selective:
    """Each operand is the product of its factors."""

    operands: dict[str, list[Factor]]
    resets: list[tuple[Factor, bool]]
    sizes: dict[int, int]  # Of the state's axes, by their labels.
    channels: list[int]
    states: int
    reverse: bool

    @property
    def factors(self) -> list[Factor]:
        return list(
            dict.fromkeys([*(one for own in self.operands.values() for one in own), *(one for one, _ in self.resets)])
        )

    @property
    def examples(self) -> list[int]:
        return [label for label in self.sizes if label not in (*self.channels, self.states)]

    @property
    def order(self) -> list[int]:
        return [*self.examples, *self.channels, self.states]

    def run(
        self, read: Callable[[Factor], jax.Array], length: int, initial: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """`read` gives `[time, *order]`, with 1 where it does not vary. So is y, without the states."""
        examples, channels = ([self.sizes[label] for label in own] for own in (self.examples, self.channels))
        rows, columns, states = math.prod(examples), math.prod(channels), self.sizes[self.states]

        def flat(array: jax.Array, has_time: bool, has_channels: bool, has_states: bool) -> jax.Array:
            own = (
                length if has_time else 1,
                *examples,
                *(size if has_channels else 1 for size in channels),
                states if has_states else 1,
            )
            array = jnp.moveaxis(jnp.broadcast_to(array, own), 0, len(examples))
            return array.reshape(rows, *[length] * has_time, *[columns] * has_channels, *[states] * has_states)

        axes = {"delta": (1, 1, 0), "drive": (1, 1, 0), "b": (1, 0, 1), "c": (1, 0, 1), "a": (0, 1, 1)}
        arrays: Arrays = present(
            initial=None if initial is None else cast(initial, FLOAT32).reshape(rows, columns, states)
        )
        for name, own in self.operands.items():
            product = functools.reduce(jnp.multiply, [cast(read(one), FLOAT32) for one in own] or [jnp.float32(1)])
            arrays[name] = flat(product, *map(bool, axes[name]))
        flags = [cast(read(one), np.dtype(bool)) == when for one, when in self.resets]
        if initial is None:  # A tree never reads its first decay, which may be anything.
            steps = jax.lax.broadcasted_iota(np.int32, (length, *[1] * len(self.order)), 0)
            flags.append(steps == (length - 1) * self.reverse)
        if flags:
            arrays["resets"] = flat(functools.reduce(jnp.logical_or, flags), True, False, False)
        results = native.evaluate(arrays, self.reverse)
        y = jnp.moveaxis(results["y"].reshape(*examples, length, *channels), len(examples), 0)
        return y, results["final"].reshape(*examples, *channels, states)


def _as_product(polynomial: Polynomial, is_inner: bool) -> tuple[list[Factor], list[tuple[Factor, bool]]]:
    """Its factors, and the flags that make it 0, each with the value at which it does."""
    resets = []
    for flag in (term for term in terms_of(polynomial) if term.is_flag):
        on, off = (polynomial.substituted({flag: Polynomial.of(number)}) for number in (1, 0))
        if on and off:
            raise Declined(_NOT_SELECTIVE)
        polynomial = on or off
        resets.append((Factor(flag.view, is_inner), not on))
    terms = terms_of(polynomial)
    if polynomial != math.prod(map(Polynomial.of, terms), start=ONE):
        raise Declined(_NOT_SELECTIVE)
    return [Factor(term.view, is_inner) for term in terms], resets


def match(
    origins: Origins, decay: Polynomial, drive: Polynomial, c: Factor, states: int, sizes: dict[int, int], reverse: bool
) -> Selective:
    is_inner = origins.loop is not None
    (decays, resets), (drives, dropped) = _as_product(decay, is_inner), _as_product(drive, is_inner)

    def opened(own: Sequence[Factor]) -> list[Factor]:
        return [one for factor in own for one in origins.factors(factor, states)]

    powers = []
    for factor in opened(decays):
        if reset := origins.as_reset(factor):
            resets.append(reset)
        else:
            powers.append(factor)
    node = origins.maker(powers[0]) if len(powers) == 1 else None
    if node is None or node.name != "exp" or node.inputs[0].dtype != FLOAT32 or dropped or states not in sizes:
        raise Declined(_NOT_SELECTIVE)
    exponent, drives = opened([Factor(powers[0].view.on(node.inputs[0]), powers[0].is_inner)]), opened(drives)

    def having_states(own: list[Factor], wanted: bool) -> list[Factor]:
        return [one for one in own if (states in one.view.labels) == wanted]

    operands = {"a": having_states(exponent, True), "delta": having_states(exponent, False), "c": [origins.earliest(c)]}
    operands |= {"b": having_states(drives, True), "drive": having_states(drives, False)}
    narrow = [*operands["b"], *operands["c"], *(flags for flags, _ in resets)]
    channels = [label for label in sizes if label != states and not any(label in one.view.labels for one in narrow)]
    if not channels or any(map(origins.has_time, operands["a"])) or any(states in one.view.labels for one, _ in resets):
        raise Declined(_NOT_SELECTIVE)
    return Selective(operands, resets, sizes, channels, states, reverse)


def in_graph(
    site: Site, decay: Polynomial, drive: Polynomial, state: View, time: int, reverse: bool
) -> Replacement | None:
    """For a recurrence whose states at all steps are one value."""
    sizes = {part.label: part.size for part in state.parts}
    length, uses = sizes.pop(time), list(uses_of(site.graph, state))
    if len(uses) != 1 or state.value.dtype != FLOAT32:
        return None
    try:
        readout = readout_by(site.graph, *uses[0])
        layer = match(Origins(site.graph, time), decay, drive, Factor(readout.c), readout.states, sizes, reverse)
    except Declined:
        return None

    def function(*arrays: jax.Array) -> list[jax.Array]:
        given = dict(zip(layer.factors, arrays))
        y, _ = layer.run(lambda factor: factor.view.read(given[factor], [time, *layer.order]), length, None)
        return [readout.result.written(y, [time, *layer.order[:-1]])]

    return Replacement([factor.view.value for factor in layer.factors], [readout.result.value], function).on_any_mesh()
