"""How a program is rewritten under the switch.

A program is what JAX is about to stage and run: a `jit`, a `pmap` or a loop that plain Python calls. While it is
traced, each function that it differentiates is rewritten first, since no cell or norm can be found once it has a
derivative. Then the whole is rewritten. If any of that fails, its Python runs again, for JAX alone.
"""

import contextlib
import contextvars
import inspect
import logging
import pickle
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jax_xsmm._core.machine import switch_variable
from jax_xsmm._rewrite.entry.accelerate import as_arrays, rewritten_outputs
from jax_xsmm._rewrite.entry.arguments import is_tracer, traced_closure
from jax_xsmm._rewrite.entry.switch import internals
from jax_xsmm._rewrite.entry.switch.internals import Fate
from jax_xsmm._rewrite.patterns import PATTERNS, PATTERNS_OF_PROGRAMS
from jax_xsmm._rewrite.program.interpreter import Rewriter
from jax_xsmm._rewrite.report.findings import findings_in
from jax_xsmm._rewrite.report.places import paths_in
from jax_xsmm._rewrite.report.summary import summarise


class Settings(NamedTuple):
    dtype: np.dtype | None


class _Stateful(Exception):
    pass


enabled: Settings | None = None

# Those of the program that this thread is tracing. It is in the keys of JAX's caches, so no other trace is reused.
_tracing = jax.make_user_context(default_value=None)

_trace_of_loss: contextvars.ContextVar[object] = contextvars.ContextVar("trace_of_loss", default=None)

_EXPLAINS = switch_variable("JAX_XSMM_EXPLAIN", "0")
_log = logging.getLogger("jax_xsmm")  # Not `warnings`, which a program may turn into errors.
_told: set[str] = set()


def _is_news(message: str) -> bool:
    is_new = message not in _told
    _told.add(message)
    return is_new


def name_of(function: Any) -> str:
    """A `partial` goes by its function's."""
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def title_of(function: Any) -> str:
    """Its name, and where it is defined."""
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    return name_of(function) + (f" ({code.co_filename}:{code.co_firstlineno})" if code else "")


def outside_programs() -> contextlib.AbstractContextManager[None]:
    return _tracing(None)


def is_in_program() -> bool:
    return _tracing.value is not None and internals.fate() is Fate.STAGED


def run_loss(call: Callable[[], Any]) -> Any:
    """The result of a function that the current program differentiates."""

    def noted() -> Any:
        token = _trace_of_loss.set(internals.staging_trace())
        try:
            return call()
        finally:
            _trace_of_loss.reset(token)

    jaxpr, with_outputs = traced_closure(noted)
    return with_outputs(as_arrays(rewritten_outputs(Rewriter(PATTERNS, _tracing.value.dtype), jaxpr)))


def is_right_in_loss() -> bool:
    """Whether stock JAX would differentiate an operation at once, where the switch first traces it."""
    return (trace := _trace_of_loss.get()) is not None and trace is internals.staging_trace()


def _are_alike(first: Any, second: Any) -> bool:
    def is_same(a: Any, b: Any) -> bool:
        return a is b or not (is_tracer(a) or is_tracer(b)) and pickle.dumps(a) == pickle.dumps(b)

    texts = {re.sub("0x[0-9a-f]+", "", str(jaxpr)) for jaxpr in (first, second)}
    return len(texts) == 1 and all(map(is_same, first.consts, second.consts))


def run_custom_function(name: str, call: Callable[[], Any]) -> Any:
    """Stock JAX runs the rule here, in the function's place. The rule must see Python's state as it is now.

    We need both. That is the same only if the function changes nothing that it reads, as a counter of keys would.
    """
    jaxpr, with_outputs = traced_closure(call)
    with contextlib.suppress(Exception):  # No error, unless it is differentiated. Then it raises again.
        for equation in jaxpr.eqns:
            internals.trace_rule(equation)
    if not _are_alike(jaxpr, traced_closure(call)[0]):
        raise _Stateful(f"{name} has a custom derivative, and computes something else each time that it is traced")
    return with_outputs(as_arrays(jaxpr_as_fun(jaxpr)()))


def _rewritten(call: Callable[[], Any], settings: Settings) -> tuple[Any, Callable[[Any], Any]]:
    """Nothing has run, or has been added to the caller's trace, by the time that this raises."""
    eager = internals.fate() in internals.RUNS_NOW
    with _tracing(settings):
        jaxpr, with_outputs = traced_closure(call)
    if any(map(internals.has_escaped, jaxpr.consts)):  # JAX would complain only when the program runs.
        raise jax.errors.UnexpectedTracerError("a tracer is among the program's constants")
    rewriter = Rewriter(PATTERNS_OF_PROGRAMS, settings.dtype, eager=eager)
    return jax.make_jaxpr(lambda: rewritten_outputs(rewriter, jaxpr))(), with_outputs


def _reason(error: Exception) -> str:
    if isinstance(error, jax.errors.UnexpectedTracerError):
        return "a value leaves a differentiated function by a side effect"
    if isinstance(error, _Stateful):
        return str(error)
    return f"rewriting it raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"


def _explain(name: str, jaxpr: Any, arguments: Sequence[Any]) -> None:
    paths = map(paths_in(arguments).get, map(id, jaxpr.consts))
    findings = findings_in(jaxpr, dict(zip(jaxpr.jaxpr.constvars, paths)), "cpu")
    if findings and _is_news(text := f"jax_xsmm explains {name}:\n{summarise(findings)}\n"):
        print(text, file=sys.stderr)


def run_program(
    name: str, settings: Settings, call: Callable[[], Any], stock: Callable[[], Any], arguments: Sequence[Any] = ()
) -> Any:
    """What `stock` gives. `call` is the same, but can run in a trace of its own. The arguments only name its layers."""
    try:
        jaxpr, with_outputs = _rewritten(call, settings)
    except Exception as error:
        reason = _reason(error)
    else:
        if _EXPLAINS:
            _explain(name, jaxpr, arguments)
        return with_outputs(as_arrays(jaxpr_as_fun(jaxpr)()))
    result = stock()  # The program's own errors come from here, with nothing chained to them.
    warning = f"jax_xsmm leaves {name} to stock JAX: {reason}. Its Python ran twice, so its side effects were repeated."
    if _is_news(warning):
        _log.warning(warning)
    return result
