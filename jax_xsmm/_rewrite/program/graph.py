"""A jaxpr as a graph that can be walked both ways, with the small functions that it calls written out."""

import dataclasses
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.export
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

# A function that is called from many places is written out only up to this many equations.
_SHORT = 32

# Two of these with the same inputs are one node, so that a pattern can compare values by identity.
_MERGED = frozenset(
    "add and broadcast_in_dim convert_element_type div eq ge gt le logistic lt mul ne not or reduce_sum reshape slice "
    "squeeze sub tanh transpose".split()
)

# The parameters whose meaning the patterns know. Any other must be absent, or have its usual value.
_KNOWN_PARAMETERS = frozenset(
    """axes axis base_dilation batch_group_count bit_width broadcast_dimensions call_jaxpr check_vma dimension
    dimension_numbers dimensions dtype feature_group_count ft_in ft_out in_specs jaxpr jvp_jaxpr_fun length lhs_dilation
    limit_indices mesh name new_dtype new_sizes newly_manual_axes num_carry num_consts out_sharding out_specs padding
    padding_config permutation precision preferred_element_type reverse rhs_dilation select_prim shape sharding sizes
    start_indices strides symbolic_zeros unroll weak_type window_dilation window_dimensions window_strides y""".split()
)
_USUAL_VALUES = {"num_streams": 1}


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    aval: Any
    known: Any = None  # A literal's or a constant's value.

    @property
    def is_array(self) -> bool:
        """Not a token, a mutable array or a library's own type."""
        return isinstance(self.aval, jax.core.ShapedArray)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def varying(self) -> frozenset[Any]:
        """The axes of a `shard_map` that it varies over."""
        return frozenset(self.aval.manual_axis_type.varying)


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    equation: Any
    inputs: list[Value]
    outputs: list[Value]
    source: Any
    oddity: str | None = dataclasses.field(init=False)  # Why no pattern can know what it computes.
    name: str = dataclasses.field(init=False)  # Its primitive's, unless it is odd. Then no pattern matches it.

    def __post_init__(self) -> None:
        self.oddity = _oddity(self)
        self.name = self.primitive if self.oddity is None else f"{self.primitive} with {self.oddity}"

    @property
    def primitive(self) -> str:
        return primitive_of(self.equation)

    @property
    def has_effects(self) -> bool:
        """Not every primitive that writes to a mutable array says so."""
        return bool(self.equation.effects) or not all(value.is_array for value in self.inputs)

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params


def bind(node: Node, arrays: Sequence[Any], **changes: Any) -> Sequence[jax.Array]:
    """Runs the node on these arrays, with any changes to its parameters."""
    primitive = node.equation.primitive
    results = primitive.bind(*arrays, **primitive.get_bind_params(node.params | changes))
    return results if primitive.multiple_results else [results]


def primitive_of(equation: Any) -> str:
    """JAX's newer primitives are objects that share one `Primitive`. They go by the names of their classes."""
    return type(equation.params["_prim"]).__name__ if "_prim" in equation.params else equation.primitive.name


def bodies_of(equation: Any) -> list[Any]:
    """The jaxprs that it calls."""
    return list(jaxprs_in_params(equation.params["_prim"].params if "_prim" in equation.params else equation.params))


def _oddity(node: Node) -> str | None:
    if not all(value.is_array for value in (*node.inputs, *node.outputs)):
        return "an operand that is no array"
    others = node.params.keys() - _KNOWN_PARAMETERS
    given = (name for name in sorted(others) if node.params[name] is not None)
    return next((name for name in given if name not in _USUAL_VALUES or node.params[name] != _USUAL_VALUES[name]), None)


def size_of(shape: Iterable[Any]) -> float:
    """A symbolic size counts as large."""
    return math.prod(math.inf if jax.export.is_symbolic_dim(size) else size for size in shape)


def bytes_of(values: Iterable[Any]) -> float:
    return sum(size_of(value.shape) * getattr(value.dtype, "itemsize", 8) for value in values)


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """The equations and the constants of a jaxpr, closed or not."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


@dataclasses.dataclass(eq=False)
class Graph:
    inputs: list[Value]
    nodes: list[Node]  # In the program's order.
    outputs: list[Value]
    activations: dict[Any, Any] = dataclasses.field(default_factory=dict)  # Those looked for.

    @classmethod
    def of(cls, jaxpr: Any, most_calls: int = 1) -> "Graph":
        """A long function is written out if it is called at most so often."""
        inputs, builder = [Value(variable.aval) for variable in opened(jaxpr)[0].invars], _Builder(most_calls)
        return cls(inputs, builder.nodes, builder.add(jaxpr, inputs, None))

    @classmethod
    def as_written(cls, jaxpr: Any) -> "Graph":
        """With no call written out and no two nodes merged.

        Operation by operation both would show: in what is compiled, checked for NaN, and free to be donated.
        """
        inputs, builder = [Value(variable.aval) for variable in opened(jaxpr)[0].invars], _Builder(None)
        return cls(inputs, builder.nodes, builder.add(jaxpr, inputs, None))

    @classmethod
    def inside(cls, call: Node) -> "Graph":
        """What a `custom_jvp` computes. It reads the call's own values, whose constants it therefore knows."""
        builder = _Builder(most_calls=1)
        return cls(call.inputs, builder.nodes, builder.add(call.params["call_jaxpr"], call.inputs, None))

    @functools.cached_property
    def makers(self) -> dict[Value, Node]:
        given = set(self.inputs)
        return {value: node for node in self.nodes for value in node.outputs if value not in given}

    @functools.cached_property
    def readers(self) -> dict[Value, list[Node]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                readers[value].append(node)
        return readers

    @functools.cached_property
    def positions(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.nodes)}

    @functools.cached_property
    def primitives(self) -> set[str]:
        return {node.name for node in self.nodes}

    @functools.cached_property
    def returned(self) -> set[Value]:
        return set(self.outputs)

    @functools.cached_property
    def live(self) -> set[Node]:
        """The nodes that the outputs or the effects need."""
        effects = {node for node in self.nodes if node.has_effects}
        return effects | self.ancestors([*self.outputs, *(value for node in effects for value in node.inputs)])

    @functools.cached_property
    def _holds_backward_pass(self) -> bool:
        return any("transpose(" in str(node.source.name_stack) for node in self.nodes)

    def is_differentiated(self, node: Node) -> bool:
        """Whether it belongs to the forward or the backward pass of a gradient that was taken before the rewriting.

        In a loop's body the name stack does not tell, but a weight's gradient is added up there by `add_any`.
        """
        if "jvp(" in str(node.source.name_stack):
            return self._holds_backward_pass
        return any(one.name == "add_any" for one in self.descendants(node.outputs[0], ("transpose", "add_any"), 2))

    def is_read(self, value: Value) -> bool:
        return bool(self.readers[value]) or value in self.returned

    def only_reader(self, value: Value) -> Node | None:
        readers = self.readers[value]
        return readers[0] if len(readers) == 1 and value not in self.returned else None

    def ancestors(self, values: Iterable[Value], given: Collection[Value] = ()) -> set[Node]:
        """The nodes that it takes to make these values from those that are given."""
        found: set[Node] = set()
        pending = list(values)
        while pending:
            value = pending.pop()
            if value not in given and (node := self.makers.get(value)) and node not in found:
                found.add(node)
                pending += node.inputs
        return found

    def descendants(self, value: Value, names: Collection[str], most: int) -> Iterator[Node]:
        """In order, the first nodes that a value reaches through primitives of these names."""
        seen: set[Node] = set()
        pending, values = set(), [value]
        while len(seen) < most:
            pending |= {node for one in values for node in self.readers[one] if node.name in names} - seen
            if not pending:
                return
            node = min(pending, key=self.positions.__getitem__)
            pending.remove(node)
            seen.add(node)
            values = node.outputs
            yield node

    def part(self, outputs: Sequence[Value], given: Collection[Value], effects: Sequence[Node] = ()) -> "Graph":
        """The graph that makes these outputs, and runs these nodes, from as few of the given values as it needs."""
        roots = [*outputs, *(value for node in effects for value in node.inputs)]
        nodes = sorted(self.ancestors(roots, given) | set(effects), key=self.positions.__getitem__)
        read = dict.fromkeys([*outputs, *(value for node in nodes for value in node.inputs)])
        return Graph([value for value in read if value in given], nodes, list(outputs))


def _is_plain_call(equation: Any) -> bool:
    if equation.primitive.name != "jit" or opened(equation.params["jaxpr"])[1]:
        return False
    params = equation.params
    placed = any(isinstance(one, jax.sharding.Sharding) for one in (*params["in_shardings"], *params["out_shardings"]))
    return not (placed or any(params["in_layouts"]) or any(params["out_layouts"]))


def is_jaxs_own(jaxpr: Any) -> bool:
    return Path(jaxpr.debug_info.func_filename or "").is_relative_to(Path(jax.__file__).parent)


class _Builder:
    def __init__(self, most_calls: int | None) -> None:
        self._most_calls = most_calls  # None changes nothing.
        self.nodes: list[Node] = []
        self._merged: dict[Any, Any] = {}

    def _literal(self, literal: Literal) -> Value:
        if np.shape(literal.val):
            return Value(literal.aval, literal.val)
        key = literal.aval, np.asarray(literal.val).tobytes()
        return self._merged.setdefault(key, Value(literal.aval, literal.val))

    def add(self, closed: Any, inputs: Sequence[Value], caller: Any) -> list[Value]:
        jaxpr, consts = opened(closed)
        values = {variable: Value(variable.aval, const) for variable, const in zip(jaxpr.constvars, consts)}
        values.update(zip(jaxpr.invars, inputs))
        calls = Counter(id(one.params["jaxpr"]) for one in jaxpr.eqns if one.primitive.name == "jit")
        # JAX's own functions were traced for whoever called them first, so their lines are not this caller's.
        borrows_line = caller is not None and is_jaxs_own(jaxpr)

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [self._literal(atom) if isinstance(atom, Literal) else values[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            arguments, source, callee = read(equation.invars), equation.source_info, equation.params.get("jaxpr")
            if caller is not None:
                names = caller.name_stack + source.name_stack
                source = (caller if borrows_line else source).replace(name_stack=names)
            if self._writes_out(equation, calls[id(callee)]):
                results = self.add(callee, arguments, source)
            else:
                results = self._node(equation, arguments, source)
            values.update(zip(equation.outvars, results))
        return read(jaxpr.outvars)

    def _writes_out(self, equation: Any, calls: int) -> bool:
        if self._most_calls is None or not _is_plain_call(equation):
            return False
        return calls <= self._most_calls or len(opened(equation.params["jaxpr"])[0].eqns) <= _SHORT

    def _node(self, equation: Any, inputs: list[Value], source: Any) -> list[Value]:
        outputs = [Value(variable.aval) for variable in equation.outvars]
        node = Node(equation, inputs, outputs, source)
        if node.name in _MERGED and self._most_calls is not None:
            first = self._merged.setdefault((equation.primitive, *inputs, *equation.params.items()), outputs)
            if first is not outputs:
                return first
        self.nodes.append(node)
        return outputs
