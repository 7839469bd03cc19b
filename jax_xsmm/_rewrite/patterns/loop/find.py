"""The patterns for each kind of loop."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jax_xsmm._core.machine import always_native
from jax_xsmm._rewrite.patterns.linear.loop import may_be_linear
from jax_xsmm._rewrite.patterns.loop.memory import steps_that_fit
from jax_xsmm._rewrite.patterns.loop.plan import gains, plan_for
from jax_xsmm._rewrite.patterns.loop.run import run, run_in_chunks
from jax_xsmm._rewrite.program.graph import Node, size_of
from jax_xsmm._rewrite.program.interpreter import Rewriter
from jax_xsmm._rewrite.program.loops import Loop
from jax_xsmm._rewrite.program.offers import Declined, Replacement, Site

_FEWEST_STEPS = 4


def _function(loop: Loop, rewriter: Rewriter, body: Any) -> Callable[..., list[jax.Array]]:
    """From the loop's operands to its final carries and its sequences. Raises `Declined` if that gains nothing."""
    length = size_of([loop.length])
    if length < (1 if always_native.value else _FEWEST_STEPS):
        raise Declined("it is short")
    plan = plan_for(loop, rewriter)
    if not gains(plan):
        raise Declined(plan.reason)
    if (most := steps_that_fit(plan)) < min(length, _FEWEST_STEPS):
        raise Declined("a few of its steps at once would take too much memory")

    def function(rewriter: Rewriter, *arrays: Any) -> list[jax.Array]:
        consts, initial, xs = loop.divide(arrays)
        whole = functools.partial(run, plan, rewriter, consts)
        state, ys = run_in_chunks(whole, initial, xs, loop.length, most, loop.reverse)
        return [*state, *ys]

    def traced_once(*arrays: Any) -> list[jax.Array]:
        inputs = list(map(jax.typeof, arrays))
        return jaxpr_as_fun(rewriter.kept(body, (*inputs, loop.circumstances), function, inputs))(*arrays)

    return traced_once if rewriter.eager else functools.partial(function, rewriter)


def _relevant(site: Site, body: Any) -> Any:
    if not site.rewriter.is_relevant(body):
        raise Declined("it holds no layer")
    return body


def find_loop(node: Node, site: Site) -> Replacement:
    """`lax.scan(lambda h, x: (jnp.tanh(x @ kernel + h @ recurrent_kernel), h), h, xs)`"""
    body = node.params["jaxpr"] if may_be_linear(node.equation) else _relevant(site, node.params["jaxpr"])
    return Replacement(node.inputs, node.outputs, _function(Loop.of_scan(node, site.graph), site.rewriter, body))


def find_loop_over_mutable_arrays(node: Node, site: Site) -> Replacement:
    """The same under `jax_scan3`."""
    body = _relevant(site, node.params["_prim"].params["jaxpr"])
    function = _function(loop := Loop.of_scan3(node, site.graph), site.rewriter, body)

    def in_place(*arrays: Any) -> list[jax.Array]:
        consts, refs, xs = loop.divide(arrays)
        results = function(*consts, *(ref[...] for ref in refs), *xs)
        for ref, final in zip(refs, results):
            ref[...] = final
        return results[len(refs) :]

    return Replacement(loop.operands, node.outputs, in_place)


def find_while_loop(node: Node, site: Site) -> Replacement:
    raise Declined("its number of steps is not known")
