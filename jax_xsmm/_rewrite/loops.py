"""A `scan` taken apart: what depends on which carry, and how to compute for all steps at once what depends on none."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from jax_xsmm._rewrite.algebra import constant, is_indicator
from jax_xsmm._rewrite.graph import Graph, Node, Value, opened
from jax_xsmm._rewrite.interpreter import Rewriter, noting

# These mean the same under vmap, at no more cost. Loops, branches, callbacks and `checkpoint` do not, and the rule of a
# `custom_vjp` need not be linear, so it must see each step's cotangent.
_MOVABLE = frozenset(
    """abs add add_any and argmax argmin atan2 bitcast_convert_type broadcast_in_dim ceil clamp concatenate
    convert_element_type copy cos cumsum custom_jvp_call div dot_general dynamic_slice eq erf erf_inv erfc exp
    exp2 expm1 floor gather ge gt integer_pow iota is_finite jit le log log1p logistic lt max min mul name ne
    neg not or pad pow pvary reduce_and reduce_max reduce_min reduce_or reduce_sum rem reshape rev round rsqrt
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin slice split sqrt square squeeze
    stack stop_gradient sub tanh transpose unstack xor""".split()
)
_DEEPEST_STACK = 8  # Of cells that are calls of one jitted function.
_RANDOM = frozenset("random_bits random_fold_in random_split random_unwrap random_wrap".split())


def _is_movable(equation: Any) -> bool:
    if equation.primitive.name in _RANDOM:  # Other generators draw other bits under vmap.
        return any(str(one.aval.dtype) == "key<fry>" for one in (*equation.invars, *equation.outvars))
    inside = (inner for jaxpr in jaxprs_in_params(equation.params) for inner in opened(jaxpr)[0].eqns)
    return equation.primitive.name in _MOVABLE and not equation.effects and all(map(_is_movable, inside))


# What a value depends on, as bits: these two, and then one for each carry.
STEP, BOUND = 1, 2  # On what is scanned over, and on a node that must stay in the loop.


class Loop:
    def __init__(self, node: Node, outer: Graph) -> None:
        self.node, self.body = node, Graph.of(node.params["jaxpr"], _DEEPEST_STACK)
        self.length, self.reverse = node.params["length"], node.params["reverse"]
        # Scan's parameters differ between releases, but what is scanned over always has one more axis outside.
        scanned = sum(a.aval.ndim > b.aval.ndim for a, b in zip(node.inputs, self.body.inputs))
        carried = sum(a.aval.ndim == b.aval.ndim for a, b in zip(node.outputs, self.body.outputs))
        self._ends = len(node.inputs) - scanned - carried, len(node.inputs) - scanned
        self.consts, self.carries, self.xs = self.divide(self.body.inputs)
        self.next, self.ys = dict(zip(self.carries, self.body.outputs)), self.body.outputs[carried:]
        self._outer = outer

        self._bits = {carry: 4 << index for index, carry in enumerate(self.carries)}
        self._sources = self._bits | dict.fromkeys(self.xs, STEP)
        for inner in self.body.nodes:
            sources = self.sources(*inner.inputs) | (0 if _is_movable(inner.equation) else BOUND)
            self._sources.update(dict.fromkeys(inner.outputs, sources))

    def divide(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        return inputs[: self._ends[0]], inputs[self._ends[0] : self._ends[1]], inputs[self._ends[1] :]

    @functools.cached_property
    def constants(self) -> dict[Value, float]:
        """Those of the consts whose every element is one known number."""
        numbers = {inner: constant(self._outer, outer) for inner, outer in zip(self.consts, self.node.inputs)}
        return {value: number for value, number in numbers.items() if number is not None}

    @functools.cached_property
    def indicators(self) -> set[Value]:
        """Those of the sequences that hold only 0 and 1."""
        outside = self.divide(self.node.inputs)[2]
        return {inner for inner, outer in zip(self.xs, outside) if is_indicator(self._outer, outer)}

    def bits(self, carries: Iterable[Value]) -> int:
        return sum(map(self._bits.__getitem__, set(carries)))

    def sources(self, *values: Value) -> int:
        """What these depend on within one step."""
        return functools.reduce(int.__or__, (self._sources.get(value, 0) for value in values), 0)

    def is_known(self, value: Value, solved: int) -> bool:
        """Whether it follows from what is scanned over and from these carries."""
        return not self.sources(value) & ~(solved | STEP)

    @functools.cached_property
    def history(self) -> dict[Value, int]:
        """What each carry's next value depends on, over any number of steps."""
        reach = {carry: self.sources(self.next[carry]) for carry in self.carries}
        for middle in self.carries:
            for carry in self.carries:
                reach[carry] |= reach[middle] if reach[carry] & self._bits[middle] else 0
        return reach

    def recurrences(self) -> list[list[Value]]:
        """The carries in groups that depend on each other, each group after those that it reads."""
        groups: dict[int, list[Value]] = {}
        for carry in self.carries:
            groups.setdefault(self.history[carry] | self._bits[carry], []).append(carry)
        return [groups[key] for key in sorted(groups, key=int.bit_count)]


@dataclasses.dataclass
class Steps:
    """One run of a loop, as far as it has been computed."""

    loop: Loop
    rewriter: Rewriter
    length: int
    initial: dict[Value, jax.Array]
    fixed: dict[Value, jax.Array]  # The same at every step.
    sequences: dict[Value, Callable[[], jax.Array]]  # With time as their first axis, and made when first asked for.
    final: dict[Value, jax.Array] = dataclasses.field(default_factory=dict)

    def _part(self, outputs: Sequence[Value], carries: Sequence[Value] = (), effects: Sequence[Node] = ()) -> Graph:
        return self.loop.body.part(outputs, {*self.fixed, *self.sequences, *carries}, effects)

    def compute(self, values: Sequence[Value]) -> list[jax.Array]:
        """For all steps at once. A value that is the same at every step gets no time axis."""
        part = self._part(values)
        arrays = [self.fixed[one] if one in self.fixed else self.sequences[one]() for one in part.inputs]
        return jax.vmap(
            lambda *arrays: self.rewriter.run(part, arrays),
            tuple(None if one in self.fixed else 0 for one in part.inputs),
            [0 if self.loop.sources(one) else None for one in values],
            axis_size=self.length,
        )(*arrays)

    def sequence(self, value: Value) -> jax.Array:
        (array,) = self.compute([value])
        return array if self.loop.sources(value) else jax.lax.broadcast(array, (self.length,))

    def give(self, values: Sequence[Value], sequences: Sequence[jax.Array]) -> None:
        for value, sequence in zip(values, sequences, strict=True):
            self.sequences.setdefault(value, functools.partial(lambda given: given, sequence))

    def delayed(self, sequence: jax.Array, first: jax.Array) -> jax.Array:
        """At each step, what the step before had."""
        return jnp.concatenate([sequence[1:], first[None]] if self.loop.reverse else [first[None], sequence[:-1]])

    def last(self, sequence: jax.Array) -> jax.Array:
        return sequence[0 if self.loop.reverse else -1]

    def solve(self, carry: Value, final: jax.Array) -> None:
        """Makes a carry a sequence, once its next value can be computed."""
        self.final[carry] = final
        self.sequences.setdefault(
            carry, functools.cache(lambda: self.delayed(self.sequence(self.loop.next[carry]), self.initial[carry]))
        )

    def scan(self, carries: Sequence[Value], ys: Sequence[Value], effects: Sequence[Node], reason: str) -> Any:
        """A loop over only these carries, which gives their final values and the sequences of `ys`."""
        part = self._part([*(self.loop.next[carry] for carry in carries), *ys], carries, effects)
        xs = [one for one in part.inputs if one not in self.fixed and one not in carries]

        def step(state: Sequence[jax.Array], slices: Sequence[jax.Array]) -> Any:
            arrays = self.fixed | dict(zip(carries, state)) | dict(zip(xs, slices))
            results = self.rewriter.run(part, [arrays[one] for one in part.inputs])
            return results[: len(carries)], results[len(carries) :]

        sequences, unroll = [self.sequences[one]() for one in xs], self.loop.node.params["unroll"]
        with noting(reason):
            initial = [self.initial[carry] for carry in carries]
            return jax.lax.scan(step, initial, sequences, self.length, self.loop.reverse, unroll)
