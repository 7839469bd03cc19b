"""All that the switch takes from JAX's internals. `check` sees that it still holds."""

import contextlib
import enum
import inspect
import sys
import traceback
from typing import Any

import jax
import jax.export
import numpy as np
from jax.extend import linear_util
from jax.extend.core import find_top_trace


class Fate(enum.Enum):
    """What becomes of an operation that is bound now."""

    RUN = enum.auto()  # At once, perhaps mapped.
    DIFFERENTIATED = enum.auto()  # Likewise, with its derivative.
    STAGED = enum.auto()  # Into a jaxpr.
    FOREIGN = enum.auto()  # Some other interpreter gets it, which may not know our primitives.


RUNS_NOW = Fate.RUN, Fate.DIFFERENTIATED
_EXPORT_FILE = inspect.unwrap(jax.export.export).__code__.co_filename


def fate() -> Fate:
    trace, at_once = find_top_trace(()), Fate.RUN
    while (kind := type(trace).__name__) in ("BatchTrace", "JVPTrace", "LinearizeTrace"):
        trace, at_once = trace.parent_trace, at_once if kind == "BatchTrace" else Fate.DIFFERENTIATED
    return at_once if kind == "EvalTrace" else Fate.STAGED if kind == "DynamicJaxprTrace" else Fate.FOREIGN


def staging_trace() -> object:
    """The trace that gets an operation which is bound now, past any `vmap`."""
    trace = find_top_trace(())
    while type(trace).__name__ == "BatchTrace":
        trace = trace.parent_trace
    return trace


def trace_rule(equation: Any) -> None:
    """Runs the Python of a custom derivative's rule now, and keeps what it made. JAX would wait until that is needed.

    A rule that asks which tangents are zero must wait.
    """
    for name in {"jvp_jaxpr_fun", "fwd_jaxpr_thunk"} & equation.params.keys():
        if not equation.params["symbolic_zeros"]:
            rule = equation.params[name]
            made = rule.call_wrapped(*[False] * (len(equation.invars) - equation.params["num_consts"]))
            equation.params[name] = linear_util.wrap_init(lambda *_, made=made: made, debug_info=rule.debug_info)


def has_escaped(value: Any) -> bool:
    """Whether it is a tracer whose trace has ended."""
    if not isinstance(value, jax.core.Tracer):
        return False
    trace = find_top_trace(())
    while trace is not None and trace is not value._trace:
        trace = getattr(trace, "parent_trace", None)
    return trace is None


def is_exporting() -> bool:
    return any(frame.f_code.co_filename == _EXPORT_FILE for frame, _ in traceback.walk_stack(sys._getframe()))


class _Exported(Exception):
    pass


def _sees_exports() -> bool:
    seen = []

    def look() -> None:
        seen.append(is_exporting())
        raise _Exported

    with contextlib.suppress(_Exported):
        jax.export.export(jax.jit(look), platforms=["cpu"])()
    return seen == [True]


def _knows_traces() -> bool:
    seen: list[tuple[Any, Fate, bool]] = []

    def look(x: Any) -> Any:
        seen.append((x, fate(), has_escaped(seen[0][0] if seen else x)))
        return x

    def transformed(x: Any) -> Any:
        return look(x), jax.vmap(look)(x), jax.jvp(look, [x], [x]), jax.vjp(look, x)[0]

    jax.make_jaxpr(transformed)(jax.ShapeDtypeStruct((1,), np.float32))
    with jax.core.eval_context():
        runs = fate() is Fate.RUN
    return runs and has_escaped(seen[0][0]) and {one[1:] for one in seen} == {(Fate.STAGED, False)}


def _traces_rules() -> bool:
    seen: list[str] = []
    forward, backward = jax.custom_jvp(lambda x: x), jax.custom_vjp(lambda x: x)
    forward.defjvp(lambda xs, dxs: (seen.append("jvp"), (*xs, *dxs))[1])  # type: ignore[func-returns-value]
    backward.defvjp(lambda x: (x, seen.append("vjp")), lambda _, dy: (dy,))  # type: ignore[func-returns-value]
    equations = jax.make_jaxpr(lambda x: (forward(x), backward(x)))(jax.ShapeDtypeStruct((), np.float32)).eqns
    for equation in equations:
        trace_rule(equation)
    # JAX's newer primitives for these are late under stock JAX too.
    return len(seen) == sum("_prim" not in equation.params for equation in equations)


def check() -> None:
    """It only traces: a script may yet configure the backend, which running anything would start."""
    advice = "Upgrade jax_xsmm, or put jax_xsmm.accelerate round the loss."
    error = RuntimeError(f"jax_xsmm cannot be enabled, as jax {jax.__version__} traces in a way that is new. {advice}")
    try:
        with jax.check_tracer_leaks(False):
            holds = _knows_traces() and _sees_exports() and _traces_rules()
    except (AttributeError, KeyError) as cause:
        raise error from cause
    if not holds:
        raise error
