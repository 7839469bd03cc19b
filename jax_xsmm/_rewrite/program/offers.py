"""What a pattern is given, and what it answers.

A pattern only offers another way to make some values. Nothing is deleted: a node runs if what it makes is still read.
So no pattern needs to know who else reads its intermediate values, except to judge whether it gains anything.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
from jax.extend.core import take_current_trace

from jax_xsmm._core.sharding import on_auto_axes
from jax_xsmm._rewrite.program.graph import Graph, Node, Value

if TYPE_CHECKING:
    from jax_xsmm._rewrite.program.interpreter import Rewriter


class Declined(Exception):
    """The program computes something else than a pattern looks for, or would not gain. The text says why.

    If it came close, `missed` names the layer that it is not, and `explain` lists it.
    """

    def __init__(self, reason: str, missed: str | None = None) -> None:
        super().__init__(reason)
        self.missed = missed


class Replacement(NamedTuple):
    """`function` takes the inputs' arrays, and gives a sequence of the outputs'."""

    inputs: Sequence[Value]
    outputs: Sequence[Value]
    function: Callable[..., Sequence[jax.Array]]
    by_products: Sequence[Value] = ()  # Those of the outputs that the program made from only some of the inputs.
    channels: range = range(0)  # The axes of the first output that the kernels had last.

    def on_any_mesh(self) -> "Replacement":
        """Lets `function` ignore shardings. Its results get those that the program gave them."""
        specs = [value.aval.sharding.spec for value in self.outputs]
        return self._replace(function=lambda *arrays: on_auto_axes(lambda own: self.function(*own), arrays, specs))


@dataclasses.dataclass(frozen=True)
class Fixed:
    """The inputs of a graph that do not change: constants, or those that are the same at every step of a loop."""

    arrays: Mapping[Value, Any] = dataclasses.field(default_factory=dict)
    trace: Any = None  # That the loop itself is bound under.
    made: dict[Hashable, Any] = dataclasses.field(default_factory=dict)  # Under that trace, by patterns.

    @classmethod
    def before_a_loop(cls, arrays: Mapping[Value, Any]) -> "Fixed":
        with take_current_trace() as trace:
            return cls(arrays, trace)


@dataclasses.dataclass(frozen=True)
class Site:
    """Where a pattern looks."""

    rewriter: "Rewriter"
    graph: Graph
    covered: set[Value]  # What the replacements of earlier nodes make, or pass through on the way.
    fixed: Fixed = dataclasses.field(default_factory=Fixed)
    images: dict[Value, range] = dataclasses.field(default_factory=dict)  # The layers' results, and their channels.
    # Complex values that those also make as reals, with one more axis for the two parts.
    twins: dict[Value, Value] = dataclasses.field(default_factory=dict)


class Pattern(NamedTuple):
    """`find` is asked about each node of these primitives. It gives a replacement, or raises `Declined`."""

    find: Callable[[Node, Site], Replacement]
    primitives: Sequence[str]
    needs_cpu: bool = True
    is_call: bool = False  # Whether such a node matters only for what is inside it,
    may_match: Callable[[Any], bool] = lambda equation: False  # or if this quick test of its equation holds.
    is_rare: bool = False  # Whether most such nodes are something else, so that only a near miss is worth telling.
