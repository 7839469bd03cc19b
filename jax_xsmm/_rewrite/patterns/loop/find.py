"""The patterns for each kind of loop."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jax_xsmm._core.machine import always_native
from jax_xsmm._rewrite.algebra.axes import View, depth_labels, factors
from jax_xsmm._rewrite.patterns import packing
from jax_xsmm._rewrite.patterns.conv.layer import has_kernel_among
from jax_xsmm._rewrite.patterns.linear.loop import may_be_linear
from jax_xsmm._rewrite.patterns.loop.memory import steps_that_fit
from jax_xsmm._rewrite.patterns.loop.plan import gains, plan_for
from jax_xsmm._rewrite.patterns.loop.run import run, run_in_chunks
from jax_xsmm._rewrite.program.graph import Graph, Node, Value, size_of
from jax_xsmm._rewrite.program.interpreter import LEFT, Rewriter
from jax_xsmm._rewrite.program.loops import Loop
from jax_xsmm._rewrite.program.offers import Declined, Fixed, Replacement, Site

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
    """`lax.while_loop(is_unfinished, lambda x: jnp.tanh(x @ kernel), x)`, whose kernel is packed before it."""
    params, reason = node.params, "its number of steps is not known"
    test, body = Graph.of(params["cond_jaxpr"]), Graph.of(params["body_jaxpr"])
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    consts = body.inputs[: second - first]
    is_plain = not (site.rewriter.eager or node.has_effects or test.outputs[0].shape)  # `vmap` makes a test of each.
    if not is_plain or not any(
        has_kernel_among(body, one, consts) or _multiplies(body, one, consts) for one in body.nodes
    ):
        raise Declined(reason)

    def function(*arrays: Any) -> list[jax.Array]:
        run, fixed = site.rewriter.run, Fixed.before_a_loop(dict(zip(consts, arrays[first:second])))
        with jax.named_scope(LEFT + reason):
            return jax.lax.while_loop(
                lambda state: run(test, [*arrays[:first], *state])[0],
                lambda state: run(body, [*arrays[first:second], *state], fixed=fixed),
                list(arrays[second:]),
            )

    return Replacement(node.inputs, node.outputs, function)


def _multiplies(graph: Graph, node: Node, weights: Collection[Value]) -> bool:
    """Whether it is a product that would gain if one of these were packed for it."""
    if node.name != "dot_general":
        return False
    result = View.whole(node.outputs[0])
    for kernel in factors(node, result, depth_labels(node)):
        columns = size_of(part.size for part in kernel.parts if part.label >= 0)
        if packing.source_of(graph, kernel, kernel.value.dtype).value in weights and columns:
            return packing.pays(size_of(result.value.shape) / columns, size_of(kernel.value.shape) / columns, columns)
    return False
