"""Primitives that call jaxprs: the same primitive, with those rewritten. Custom derivatives are never opened."""

from collections.abc import Sequence
from typing import Any

import jax

from jax_xsmm._rewrite.graph import Graph, Node
from jax_xsmm._rewrite.interpreter import Replacement, Site, bind, noting, pattern

_BODIES = "jaxpr", "call_jaxpr", "body_jaxpr", "cond_jaxpr", "branches"


def with_new_bodies(node: Node, site: Site, reason: str | None = None) -> Replacement:
    def rewritten(params: dict[str, Any]) -> dict[str, Any]:
        if (primitive := params.get("_prim")) is not None:
            return {"_prim": type(primitive)(**primitive.params | rewritten(primitive.params))}
        return {name: jax.tree.map(site.rewriter.rewritten, params[name]) for name in _BODIES if name in params}

    def function(*arrays: Any) -> Sequence[jax.Array]:
        bodies = rewritten(node.params)
        if site.rewriter.eager and "donated_invars" in node.params:  # As inside a `jit`, which keeps its operands.
            bodies["donated_invars"] = (False,) * len(node.inputs)
        with noting(reason):
            return bind(node, arrays, **bodies)

    return Replacement(node.inputs, node.outputs, function)


@pattern("jit", "cond", "checkpoint", "remat2", "RematTraced", is_call=True)
def find_call(node: Node, site: Site) -> Replacement:
    return with_new_bodies(node, site)


@pattern("while", is_call=True)
def find_while_loop(node: Node, site: Site) -> Replacement:
    return with_new_bodies(node, site, "its number of steps is not known")


@pattern("shard_map", is_call=True)
def find_shard_map(node: Node, site: Site) -> Replacement | None:
    params = node.params
    if node.oddity or not site.rewriter.is_relevant(params["jaxpr"]):
        return None
    graph = Graph.of(params["jaxpr"])
    function = jax.shard_map(
        lambda *arrays: tuple(site.rewriter.run(graph, arrays)),
        **{name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")},
        axis_names=params["newly_manual_axes"],
    )
    return Replacement(node.inputs, node.outputs, function)
