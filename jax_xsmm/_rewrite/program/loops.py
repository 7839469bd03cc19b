"""A `scan` taken apart: what depends on which carry, and how to compute for all steps at once what depends on none."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_xsmm._rewrite.algebra.axes import View
from jax_xsmm._rewrite.algebra.constants import as_mask, constant
from jax_xsmm._rewrite.program.graph import Graph, Node, Value, bind, bodies_of, opened
from jax_xsmm._rewrite.program.interpreter import LEFT, Rewriter
from jax_xsmm._rewrite.program.offers import Declined, Fixed, Replacement
from jax_xsmm._rewrite.program.rules import known_function

# These mean the same under vmap, at no more cost. Loops, branches, callbacks and `checkpoint` do not, and nor do the
# derivative rules of users, which may have effects and must see each step's cotangent.
_MOVABLE = frozenset(
    """abs add add_any and argmax argmin atan2 bitcast_convert_type broadcast_in_dim ceil clamp concatenate
    complex conj convert_element_type copy cos cumsum div dot_general dynamic_slice eq erf erf_inv erfc exp
    exp2 expm1 floor gather ge gt imag integer_pow iota is_finite jit le log log1p logistic lt max min mul name ne
    neg not or pad pow pvary real reduce_and reduce_max reduce_min reduce_or reduce_sum rem reshape rev round rsqrt
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin slice split sqrt square squeeze
    stack stop_gradient sub tanh transpose unstack xor""".split()
)
_DEEPEST_STACK = 8  # Of cells that are calls of one jitted function.
_RANDOM = frozenset("random_bits random_fold_in random_split random_unwrap random_wrap".split())


def _is_movable(equation: Any) -> bool:
    if equation.primitive.name in _RANDOM:  # Other generators draw other bits under vmap.
        return any(str(one.aval.dtype) == "key<fry>" for one in (*equation.invars, *equation.outvars))
    if equation.primitive.name == "custom_jvp_call":
        return bool(known_function(equation))
    inside = (inner for jaxpr in bodies_of(equation) for inner in opened(jaxpr)[0].eqns)
    return equation.primitive.name in _MOVABLE and not equation.effects and all(map(_is_movable, inside))


# What a value depends on, as bits: these two, and then one for each carry.
SCANNED = 1  # On what is scanned over.
IMMOVABLE = 2  # On a node that must stay in the loop.


class Loop:
    """The body's inputs, like the operands, are the consts, the carries and the sequences. `ends` parts the three."""

    def __init__(
        self, body: Graph, operands: Sequence[Value], ends: tuple[int, int], params: Any, outer: Graph
    ) -> None:
        self.body, self.operands, self._ends, self._outer = body, operands, ends, outer
        self.length, self.reverse, self.unroll = params["length"], params["reverse"], params["unroll"]
        self.consts, self.carries, self.xs = self.divide(body.inputs)
        self.next, self.ys = dict(zip(self.carries, body.outputs)), body.outputs[len(self.carries) :]

        self._bits = {carry: 4 << index for index, carry in enumerate(self.carries)}
        self._sources = self._bits | dict.fromkeys(self.xs, SCANNED)
        for inner in self.body.nodes:
            sources = self.sources(*inner.inputs) | (
                0 if _is_movable(inner.equation) and not inner.has_effects else IMMOVABLE
            )
            self._sources.update(dict.fromkeys(inner.outputs, sources))

    @classmethod
    def of_scan(cls, node: Node, outer: Graph) -> "Loop":
        if node.oddity:
            raise Declined(f"it has {node.oddity}")
        body = Graph.of(node.params["jaxpr"], _DEEPEST_STACK)
        # Scan's parameters differ between releases, but what is scanned over always has one more axis outside.
        scanned = sum(a.aval.ndim > b.aval.ndim for a, b in zip(node.inputs, body.inputs))
        carried = sum(a.aval.ndim == b.aval.ndim for a, b in zip(node.outputs, body.outputs))
        ends = len(node.inputs) - scanned - carried, len(node.inputs) - scanned
        return cls(body, node.inputs, ends, node.params, outer)

    @classmethod
    def of_scan3(cls, node: Node, outer: Graph) -> "Loop":
        """Under `jax_scan3`, a carry is a mutable array that each step first reads and then writes."""
        params = node.params["_prim"].params
        if params["reverse"]:  # It goes forwards all the same, which JAX may yet change.
            raise Declined("it is reversed under jax_scan3")
        body = Graph.of(params["jaxpr"], _DEEPEST_STACK)
        operands = dict(zip(body.inputs, node.inputs))
        xs = list(itertools.compress(body.inputs, params["extensives"]))
        refs = [value for value in body.inputs if not value.is_array]
        consts = [value for value in body.inputs if value not in xs + refs]
        for ref in refs:
            uses = [(use.primitive, len(use.inputs)) for use in body.readers[ref]]
            if ref in xs or uses != [("get", 1), ("swap", 2)] or body.is_read(body.readers[ref][1].outputs[0]):
                raise Declined("it has a mutable array that is no carry")
        reads, writes = ([body.readers[ref][index] for ref in refs] for index in (0, 1))
        plain = Graph(
            [*consts, *(read.outputs[0] for read in reads), *xs],
            [inner for inner in body.nodes if inner not in reads + writes],
            [*(write.inputs[1] for write in writes), *body.outputs],
        )
        ends = len(consts), len(consts + refs)
        return cls(plain, [operands[value] for value in consts + refs + xs], ends, params, outer)

    def divide(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        return inputs[: self._ends[0]], inputs[self._ends[0] : self._ends[1]], inputs[self._ends[1] :]

    @functools.cached_property
    def constants(self) -> dict[Value, float]:
        """Those of the consts whose every element is one known number."""
        numbers = {inner: constant(self._outer, outer) for inner, outer in zip(self.consts, self.operands)}
        return {value: number for value, number in numbers.items() if number is not None}

    @functools.cached_property
    def indicators(self) -> set[Value]:
        """Those of the sequences that hold only 0 and 1."""
        outside = self.divide(self.operands)[2]
        return {inner for inner, outer in zip(self.xs, outside) if as_mask(self._outer, View.whole(outer))}

    @property
    def circumstances(self) -> Hashable:
        """All that is known of it but its body and the types of its inputs."""
        facts = tuple((self.constants.get(value), value in self.indicators) for value in self.body.inputs)
        return self.length, self.reverse, self.unroll, self._ends, facts

    def bits(self, carries: Iterable[Value]) -> int:
        return sum(map(self._bits.__getitem__, set(carries)))

    def sources(self, *values: Value) -> int:
        """What these depend on within one step."""
        return functools.reduce(int.__or__, (self._sources.get(value, 0) for value in values), 0)

    def is_known(self, value: Value, solved: int) -> bool:
        """Whether it follows from what is scanned over and from these carries."""
        return not self.sources(value) & ~(solved | SCANNED)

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

    def part(self, outputs: Sequence[Value], carries: Sequence[Value] = (), effects: Sequence[Node] = ()) -> Graph:
        return self.loop.body.part(outputs, {*self.fixed, *self.sequences, *carries}, effects)

    def compute(self, values: Sequence[Value]) -> list[jax.Array]:
        """For all steps at once. A value that is the same at every step gets no time axis."""
        part = self.part(values)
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
            if (node := self.loop.body.makers.get(value)) and node.name == "name":  # For `checkpoint`'s policies.
                (sequence,) = bind(node, [sequence])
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
        part = self.part([*(self.loop.next[carry] for carry in carries), *ys], carries, effects)
        return Remainder(self.loop, self.rewriter, self.length, part, carries, reason).run(self.operands(part, carries))

    def operands(self, part: Graph, carries: Sequence[Value]) -> "Operands":
        fixed = {index: self.fixed[one] for index, one in enumerate(part.inputs) if one in self.fixed}
        others = {index: one for index, one in enumerate(part.inputs) if index not in fixed and one not in carries}
        sequences = {index: self.sequences[one]() for index, one in others.items()}
        return Operands(fixed, [self.initial[carry] for carry in carries], sequences)


class Operands(NamedTuple):
    """Those of a `Remainder`. The keys are places among its part's inputs."""

    fixed: dict[int, jax.Array]
    initial: list[jax.Array]
    sequences: dict[int, jax.Array]


@dataclasses.dataclass(frozen=True)
class Remainder:
    """A loop over part of a body, which gives the carries' next values and then the sequences. It holds no array."""

    loop: Loop
    rewriter: Rewriter
    length: int
    part: Graph
    carries: Sequence[Value]
    reason: str

    def run(
        self, operands: Operands, more: Any = None, settle: Callable[[Any], Mapping[Node, Replacement]] = lambda _: {}
    ) -> Any:
        """`more` is scanned over too, and `settle` gives some nodes' replacements from a step's slices of it."""
        fixed = Fixed.before_a_loop({self.part.inputs[index]: array for index, array in operands.fixed.items()})

        def step(state: Sequence[jax.Array], slices: Any) -> Any:
            carried, arrays = dict(zip(self.carries, state)), operands.fixed | slices[0]
            inputs = [arrays[index] if index in arrays else carried[one] for index, one in enumerate(self.part.inputs)]
            results = self.rewriter.run(self.part, inputs, settle(slices[1]), fixed)
            return results[: len(self.carries)], results[len(self.carries) :]

        with jax.named_scope(LEFT + self.reason):
            # JAX takes a symbolic length only from a sequence.
            xs = operands.sequences, more, jnp.zeros((self.length, 0))
            return jax.lax.scan(step, operands.initial, xs, None, self.loop.reverse, self.loop.unroll)
