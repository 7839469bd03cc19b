"""Steps on meshes of CPU devices, and what their programs send between devices."""

import math
import re

import jax
import jax.numpy as jnp
from support import targets

TOLERANCE = 2e-5
FLAGS = ("mask", "lengths", "resets")


def step(layer):
    """Turns a function of the operands into one that gives its results and the gradients of the sum of their sines."""

    def results_and_gradients(operands):
        floats = {name: operand for name, operand in operands.items() if name not in FLAGS}
        results, pull_back = jax.vjp(lambda floats: layer(operands | floats), floats)
        return results, pull_back(jax.tree.map(jnp.cos, results))[0]

    return results_and_gradients


def make_mesh(kind, *shape):
    return jax.make_mesh(
        shape, ("a", "b")[: len(shape)], (kind,) * len(shape), devices=jax.devices()[: math.prod(shape)]
    )


def run_on(mesh, function, operands, specs):
    with jax.set_mesh(mesh):
        operands = jax.device_put(operands, specs)
        compiled = jax.jit(function).lower(operands).compile()
        assert targets(compiled), "no native kernel in the program"
        return compiled(operands), compiled


def instructions(compiled):
    """The result type and the opcode of each."""
    return re.findall(r"= (\(.*?\)|\S+) ([a-z-]+)\(", compiled.as_text())


def communication(compiled):
    """The number of elements that each kind of collective yields."""
    elements = {}
    for result, opcode in instructions(compiled):
        if opcode.startswith(("all-", "collective-", "reduce-scatter")):
            shapes = [re.findall(r"\d+", shape) for shape in re.findall(r"\[(.*?)\]", result)]
            elements[opcode] = elements.get(opcode, 0) + sum(math.prod(map(int, shape)) for shape in shapes)
    return elements
