"""Primitives that call jaxprs: the same primitive, with those rewritten. A derivative's rule is never rewritten."""

from collections.abc import Sequence
from typing import Any

import jax

from jax_xsmm._rewrite.program.graph import Graph, Node, bind
from jax_xsmm._rewrite.program.offers import Declined, Replacement, Site

PRIMITIVES = "jit", "cond", "checkpoint", "remat2", "RematTraced", "scan", "Scan3", "while"
WITH_RULES = "custom_jvp_call", "custom_vjp_call"
_BODIES = "jaxpr", "call_jaxpr", "body_jaxpr", "cond_jaxpr", "branches"


def open_call(node: Node, site: Site) -> Replacement:
    """`jax.checkpoint(block)(x)`"""

    def rewritten(params: dict[str, Any]) -> dict[str, Any]:
        if (primitive := params.get("_prim")) is not None:
            return {"_prim": type(primitive)(**primitive.params | rewritten(primitive.params))}
        return {name: jax.tree.map(site.rewriter.rewritten, params[name]) for name in _BODIES if name in params}

    def function(*arrays: Any) -> Sequence[jax.Array]:
        changes = rewritten(node.params)
        if site.rewriter.eager and "donated_invars" in node.params:  # As inside a `jit`, which keeps its operands.
            changes["donated_invars"] = (False,) * len(node.inputs)
        return bind(node, arrays, **changes)

    return Replacement(node.inputs, node.outputs, function)


def open_shard_map(node: Node, site: Site) -> Replacement:
    """`jax.shard_map(block, ...)(x)`"""
    params = node.params
    if node.oddity:
        raise Declined(f"it has {node.oddity}")
    if not site.rewriter.is_relevant(params["jaxpr"]):
        raise Declined("it holds no layer")
    graph = Graph.of(params["jaxpr"])
    function = jax.shard_map(
        lambda *arrays: tuple(site.rewriter.run(graph, arrays)),
        **{name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")},
        axis_names=params["newly_manual_axes"],
    )
    return Replacement(node.inputs, node.outputs, function)
