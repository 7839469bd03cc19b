"""The operations and layers of a traced program, and what each runs on.

Everything is read from the jaxpr, so a function that `jit` has already cached is explained like any other.
"""

import collections
import dataclasses
import enum
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.export

from jax_xsmm._core.fallback import FALLBACK, describe
from jax_xsmm._core.machine import cpu_info
from jax_xsmm._core.passes import PRIMITIVES, Forward, Pass, Tangent, backward_p, forward_p
from jax_xsmm._rewrite.patterns import PATTERNS
from jax_xsmm._rewrite.program.graph import bodies_of, opened, primitive_of
from jax_xsmm._rewrite.program.interpreter import ACCELERATED, LEFT, MISSED
from jax_xsmm._rewrite.report.places import Origins, line_of, scopes_of

_PRODUCTS = "dot_general", "conv_general_dilated"
_POOLS = "reduce_window_max", "reduce_window_sum", "select_and_scatter_add"
_LOOPS = "scan", "Scan3", "while"

_TOO_LATE = (
    "the function holds its backward pass already, where no cell, norm, attention or activation can be fused. "
    "Put accelerate round the loss instead, or call jax_xsmm.enable() first"
)


class Verdict(enum.Enum):
    NATIVE = enum.auto()
    LEFT = enum.auto()
    MISSED = enum.auto()
    ADVICE = enum.auto()
    UNLISTED = enum.auto()  # A product of a fallback, which has a finding of its own.


@dataclasses.dataclass(frozen=True)
class Finding:
    name: str
    arrays: str
    verdict: Verdict
    reason: str
    features: Sequence[str] = ()
    multiply_adds: float = 0
    line: str = ""
    scope: str = ""
    weights: str | None = None  # Their path among the arguments.
    label: str = ""  # Whichever of the last two tells the layer from the others.
    is_accelerated: bool = False


@dataclasses.dataclass(frozen=True)
class _Surroundings:
    """Of a jaxpr, or of an equation."""

    origins: Origins
    platform: str
    scopes: tuple[str, ...] = ()
    stack: str = ""  # The scopes, with the transformations round them.
    repeats: float = 1  # A `while_loop` counts as one step.

    def of(self, equation: Any) -> "_Surroundings":
        scopes, stack = (*self.scopes, *scopes_of(equation)), f"{self.stack}/{equation.source_info.name_stack}"
        return dataclasses.replace(self, scopes=scopes, stack=stack)

    def inside(self, equation: Any, body: Any) -> "_Surroundings":
        params = equation.params["_prim"].params if "_prim" in equation.params else equation.params
        repeats = self.repeats * _number(params.get("length", 1))
        return dataclasses.replace(self, origins=self.origins.inside(equation, body), repeats=repeats)

    @property
    def is_backward_pass_that_accelerate_was_given(self) -> bool:
        return ACCELERATED in self.scopes and "transpose(" in self.stack.rpartition(ACCELERATED)[2]


def _number(size: Any) -> float:
    """A symbolic size counts as 1."""
    return 1 if jax.export.is_symbolic_dim(size) else size


def _sized(equation: Any) -> list[jax.ShapeDtypeStruct]:
    avals = (variable.aval for variable in (*equation.invars, *equation.outvars))
    return [jax.ShapeDtypeStruct(tuple(map(_number, aval.shape)), aval.dtype) for aval in avals]


def _multiply_adds(equation: Any) -> float:
    params = equation.params
    if equation.primitive in PRIMITIVES:
        inputs = _sized(equation)[: len(equation.invars)]
        return _number(params["step"].multiply_adds(inputs))
    if equation.primitive.name not in _PRODUCTS:
        return 0
    left, right, result = _sized(equation)
    if equation.primitive.name == "dot_general":
        return result.size * math.prod(left.shape[axis] for axis in params["dimension_numbers"][0][0])
    taps = math.prod(right.shape[axis] for axis in params["dimension_numbers"].rhs_spec[1:])
    return result.size * taps / math.prod(params["lhs_dilation"])


def _weights(equation: Any, origins: Origins) -> str | None:
    if equation.primitive in PRIMITIVES:
        named = zip(equation.params["step"].inputs, equation.invars)
        candidates = [atom for name, atom in named if "kernel" in name or name == "scale"]
    else:
        candidates = equation.invars[::-1] if equation.primitive.name in _PRODUCTS else []
    return next(filter(None, map(origins.of, candidates)), None)


def _of_pass(step: Pass, inputs: list[Any], platform: str) -> Finding:
    sides = dict(zip(step.inputs, inputs)), step.specs(inputs)
    arrays = " -> ".join(", ".join(f"{name} {describe(array)}" for name, array in side.items()) for side in sides)
    features = step.operation.features(step.members(inputs)) if isinstance(step, Forward) else ()
    return Finding(step.title, arrays, *_where_it_runs(step, inputs, platform), features)


def _where_it_runs(step: Pass, inputs: list[Any], platform: str) -> tuple[Verdict, str]:
    if platform != "cpu":
        return Verdict.LEFT, f"fallback: jx.reference, as the platform is {platform}"
    meshes = [array.sharding.mesh for array in inputs]
    if reason := step.reason_to_leave(inputs, max(1 if mesh.manual_axes else mesh.size for mesh in meshes)):
        return Verdict.LEFT, f"XLA: {reason}"
    if isinstance(step, Tangent):
        inside = _findings(jax.make_jaxpr(step.by_rules)(*inputs), _Surroundings(Origins({}), platform))
        if product := next((one for one in inside if one.verdict is Verdict.NATIVE), None):
            return Verdict.NATIVE, f"products {product.reason}, and the rest in XLA"
        return Verdict.LEFT, "XLA: from what the forward pass saved"
    compute = f", in {step.operation.compute}" if hasattr(step.operation, "compute") else ""
    return Verdict.NATIVE, f"native ({cpu_info().isa}{compute})"


def _has_product(jaxpr: Any) -> bool:
    return any(
        one.primitive.name in _PRODUCTS or one.primitive in PRIMITIVES or any(map(_has_product, bodies_of(one)))
        for one in jaxpr.eqns
    )


def _is_nearly_a_layer(equation: Any) -> bool:
    primitive = primitive_of(equation)
    return primitive in _PRODUCTS + _POOLS or primitive in _LOOPS and any(map(_has_product, bodies_of(equation)))


def _of_equation(equation: Any, here: _Surroundings) -> Iterator[Finding]:
    primitive, inputs = primitive_of(equation), [variable.aval for variable in equation.invars]
    arrays, notes = ", ".join(describe(aval) for aval in inputs if hasattr(aval, "dtype")), scopes_of(equation)
    if primitive in PATTERNS or equation.primitive is forward_p:  # The node's derivatives have its notes too.
        for note in dict.fromkeys(note.removeprefix(MISSED) for note in notes if note.startswith(MISSED)):
            name, reason = note.split(": ", 1)
            yield Finding(name, arrays, Verdict.MISSED, f"near miss: {reason}")
    if equation.primitive in PRIMITIVES:
        yield _of_pass(equation.params["step"], inputs, here.platform)
    elif primitive == "name" and equation.params["name"].startswith(FALLBACK):
        _, name, arrays, reason = equation.params["name"].split("\n")
        yield Finding(name, arrays, Verdict.LEFT, f"fallback: {reason}")
    elif FALLBACK in here.scopes:
        if primitive in _PRODUCTS:
            yield Finding(primitive, arrays, Verdict.UNLISTED, "XLA: it is part of a fallback")
    elif ACCELERATED in here.scopes:
        if _is_nearly_a_layer(equation):
            reasons = [note.removeprefix(LEFT) for note in notes if note.startswith(LEFT)]
            reason = reasons[0] if reasons else "it is inside a custom derivative, or another call that is not opened"
            yield Finding(primitive, arrays, Verdict.LEFT, f"XLA: {reason}")
    elif primitive in _PRODUCTS:
        where = f" in {equation.source_info.name_stack}" if equation.source_info.name_stack else ""
        yield Finding(primitive, arrays, Verdict.LEFT, f"XLA: a product{where} that is no layer of ours")


def _bodies_that_run(equation: Any, platform: str) -> list[Any]:
    """Of a `platform_dependent`, one. Its last branch is for any platform that it does not name."""
    if not (platforms := equation.params.get("branches_platforms")):
        return bodies_of(equation)
    return [bodies_of(equation)[next((i for i, names in enumerate(platforms) if platform in (names or ())), -1)]]


def _findings(jaxpr: Any, outer: _Surroundings) -> Iterator[Finding]:
    for equation in opened(jaxpr)[0].eqns:
        here = outer.of(equation)
        for found in _of_equation(equation, here):
            # `einsum` makes a scope of its subscripts.
            scope = "/".join(name for name in here.scopes if not name.startswith("jax_xsmm_") and "->" not in name)
            yield dataclasses.replace(
                found,
                multiply_adds=0 if found.verdict is Verdict.MISSED else here.repeats * _multiply_adds(equation),
                line=line_of(equation),
                scope=scope,
                weights=_weights(equation, here.origins),
                is_accelerated=ACCELERATED in here.scopes,
            )
            if here.is_backward_pass_that_accelerate_was_given and equation.primitive is not backward_p:
                yield Finding("backward pass", "", Verdict.ADVICE, _TOO_LATE)
        here.origins.follow(equation)
        for body in _bodies_that_run(equation, here.platform):
            yield from _findings(body, here.inside(equation, body))


def findings_in(jaxpr: Any, paths: Mapping[Any, str | None], platform: str) -> list[Finding]:
    """In the order met, with any advice last and once. `paths` are those of some of the jaxpr's own variables."""
    found = list(_findings(jaxpr, _Surroundings(Origins(paths), platform)))
    layers: dict[str, set[str]] = collections.defaultdict(set)
    for one in found:
        layers[one.scope] |= {one.weights.rpartition("/")[0]} if one.weights else set()

    def labelled(one: Finding) -> Finding:
        is_vague = not one.scope or len(layers[one.scope]) > 1
        return dataclasses.replace(one, label=one.weights if one.weights and is_vague else one.scope)

    advice = dict.fromkeys(one for one in found if one.verdict is Verdict.ADVICE)
    return [*(labelled(one) for one in found if one.verdict is not Verdict.ADVICE), *advice]
