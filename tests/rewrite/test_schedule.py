"""Which nodes and replacements run, and in what order."""

import jax
import jax.numpy as jnp

from jax_xsmm._rewrite.program.graph import Graph
from jax_xsmm._rewrite.program.offers import Replacement
from jax_xsmm._rewrite.program.schedule import schedule


def order(function, **offers):
    """Each offer is found at the node of that primitive, and names those that make its inputs and its outputs.

    Replacements come back in capitals.
    """
    graph = Graph.of(jax.make_jaxpr(function)(1.0))
    nodes = {node.name: node for node in graph.nodes}

    def values(names):
        return [graph.inputs[0] if name == "x" else nodes[name].outputs[0] for name in names.split()]

    found = {
        nodes[name]: Replacement(values(inputs), values(outputs), None, values(outputs)[1:])
        for name, (inputs, outputs) in offers.items()
    }
    steps, _ = schedule(graph, found)
    return " ".join(step.node.primitive.upper() if step.replacement else step.node.primitive for step in steps)


def test_what_nobody_reads_does_not_run_but_effects_do():
    def function(x):
        jnp.exp(x)
        jax.debug.callback(print, jnp.cos(x))
        return jnp.sin(x)

    assert order(function) == "cos debug_callback sin"


def test_a_replaced_node_runs_only_for_its_other_readers():
    assert order(lambda x: jnp.cos(jnp.sin(x)), sin=("x", "cos")) == "SIN"
    assert order(lambda x: (y := jnp.sin(x), jnp.cos(y)), sin=("x", "cos")) == "sin SIN"


def test_a_replacement_waits_for_an_input_that_the_program_made_later():
    assert order(lambda x: jnp.sin(x) + jnp.cos(x), sin=("x cos", "add")) == "cos SIN"


def test_the_first_offer_wins():
    assert order(lambda x: jnp.sin(x) + jnp.cos(x), sin=("x cos", "add"), cos=("x sin", "add")) == "cos SIN"


def test_a_by_product_brings_its_replacement_forward():
    def function(x):
        y = jnp.sin(x)
        return jnp.exp(y), jnp.tanh(y)

    assert order(function, sin=("x", "tanh sin")) == "SIN exp"


def test_replacements_that_wait_for_each_others_by_products_leave_those_to_the_nodes():
    def function(x):
        first, second = jnp.sin(x), jnp.cos(x)
        return first + second, second * first

    assert order(function, sin=("x cos", "add sin"), cos=("x sin", "mul cos")) == "sin cos SIN COS"
