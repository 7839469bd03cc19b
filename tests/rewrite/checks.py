"""What the tests of `accelerate` ask: is it the same function, and what did it find?"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params
from support import assert_close

import jax_xsmm as jx
from jax_xsmm._core.machine import always_native

CELLS = "lstm", "gru", "gru_reset_before", "rnn"


def noise(seed, *shape, dtype=np.float32, scale=1.0):
    """In NumPy, so that making it compiles nothing."""
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def _flat(array):
    """Each line along the last axis but one starts with a run of equal values."""
    axis = max(array.ndim - 2, 0)
    return array.take(np.maximum(np.arange(array.shape[axis]), array.shape[axis] // 2), axis)


# Noise, made more like real data.
FLAVOURS = {
    "sparse": lambda array: np.where(array > 1, array, 0).astype(array.dtype),
    "flat": _flat,
    "whole": lambda array: np.round(2 * array).astype(array.dtype),
    "outliers": lambda array: np.where(array > 2, 30 * array, array).astype(array.dtype),
}


def types(tree):
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype, jax.typeof(leaf).weak_type), tree)


def _is_float(leaf):
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def _directions(arrays):
    return [jnp.asarray(noise(100 + index, *array.shape, dtype=array.dtype)) for index, array in enumerate(arrays)]


def derivatives(function, *args, forward=True):
    """The results, a gradient for every float argument, and a tangent of every float result."""
    leaves, tree = jax.tree.flatten(args)
    floats = {index: leaf for index, leaf in enumerate(leaves) if _is_float(leaf)}

    def of_floats(floats):
        results = function(*tree.unflatten([floats.get(index, leaf) for index, leaf in enumerate(leaves)]))
        return list(filter(_is_float, jax.tree.leaves(results))), results

    @jax.jit
    def everything(floats):
        outputs, pull, results = jax.vjp(of_floats, floats, has_aux=True)
        directions = dict(zip(floats, _directions(floats.values())))
        tangents = jax.jvp(of_floats, (floats,), (directions,), has_aux=True)[1] if forward else None
        return {"results": results, "gradients": pull(_directions(outputs))[0], "tangents": tangents}

    return everything(floats)


def assert_alike(actual, expected, tolerance=2e-5):
    """Floats are close, and all else is equal. A gradient that cancels to nothing is judged by its neighbours."""
    assert types(actual) == types(expected)
    pairs = list(zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected)))
    sizes = [np.abs(np.asarray(one, np.float64)).max(initial=0) for _, one in pairs if _is_float(one)]
    floor = 0.05 * max(filter(np.isfinite, sizes), default=0)
    for (path, ours), theirs in pairs:
        where = jax.tree_util.keystr(path)
        if _is_float(theirs):
            assert_close(*({where: np.append(np.asarray(one, np.float64), floor)} for one in (ours, theirs)), tolerance)
        elif jnp.issubdtype(theirs.dtype, jax.dtypes.prng_key):
            np.testing.assert_array_equal(jax.random.key_data(ours), jax.random.key_data(theirs), where)
        else:
            np.testing.assert_array_equal(ours, theirs, where)


def found(function, *args):
    """The names of the operations that run natively, in order."""
    return [entry.name for entry in jx.explain(function, *args) if entry.native]


def assert_same(function, *args, outside=lambda function: function, tolerance=2e-5, forward=True):
    """Compares values and derivatives with and without `accelerate`, and gives what it found.

    It does so under the test's settings and under users'. A function with a `custom_vjp` has no `forward` mode.
    """
    accelerated, expected = outside(jx.accelerate(function)), derivatives(outside(function), *args, forward=forward)
    for is_forced in {always_native.value, False}:
        with always_native(is_forced):
            actual = derivatives(accelerated, *args, forward=forward)
        for part in expected:
            assert_alike({part: actual[part]}, {part: expected[part]}, tolerance)
    return found(accelerated, *args)


def equations(jaxpr):
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def fused(function, *args):
    """The epilogue of each layer."""
    passes = [
        one.params["step"] for one in equations(jax.make_jaxpr(jx.accelerate(function))(*args)) if "step" in one.params
    ]
    layers = [layer for step in passes for layer in getattr(step.operation, "layers", [step.operation])]
    return [layer.epilogue for layer in layers if hasattr(layer, "epilogue")]


def only(names, *kinds):
    return [name for name in names if name in kinds]


@dataclasses.dataclass
class Program:
    """A generated function, and how often each operation must be found in it."""

    choices: Any
    function: Callable
    args: tuple
    counts: dict[str, int]
    outside: Callable = lambda function: function
    tolerance: float = 2e-5
    forward: bool = True

    def check(self):
        print(self.choices)
        names = assert_same(
            self.function, *self.args, outside=self.outside, tolerance=self.tolerance, forward=self.forward
        )
        counts = {name: names.count(name) for name in self.counts}
        assert counts == self.counts, jx.explain(self.outside(jx.accelerate(self.function)), *self.args)


X, KERNEL, BIAS, XS = noise(0, 4, 4), noise(1, 4, 4, scale=0.5), noise(2, 4), noise(3, 5, 4, 4)


def layer(kernel, x):
    return jnp.tanh(x @ kernel + kernel[0])


def recurrent(kernel, xs):
    """The last state of a plain RNN."""
    return jax.lax.scan(lambda h, x: (jnp.tanh(h @ kernel + x @ kernel.T), None), xs[0], xs)[0]


@contextlib.contextmanager
def compilations():
    """Lists the programs that are lowered, whether or not a cache then holds their code."""
    events = []

    def listen(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
