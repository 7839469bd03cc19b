"""An entry of operations.py with its right answers: the derivatives of `jx.reference`, taken once in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from support import assert_close, normal, wide

import jax_xsmm as jx

TOLERANCE = 1e-5


def as_vector(tree):
    return ravel_pytree(tree)[0]


def loss_of(function):
    return lambda *operands: sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(function(*operands)))


class Case:
    """`function` is the operation as a map between vectors, so one Jacobian and one Hessian answer for everything."""

    def __init__(self, entry):
        self.entry, self.operands = entry, entry.operands()
        self.native = functools.partial(entry.function, jx)
        self.reference = jax.jit(functools.partial(entry.function, jx.reference))
        self.function = self._between_vectors(self.native)
        self.loss = loss_of(self.function)
        self.point = np.concatenate([operand.ravel() for operand in self.operands])
        self.direction = np.asarray(normal(9, self.point.size))

        exact = self._between_vectors(self.reference)
        self._derivatives = jax.jit(lambda at: (exact(at), jax.jacfwd(exact)(at), jax.hessian(loss_of(exact))(at)))
        self.value, self.jacobian, self.gradient, self.hessian = self.exact(self.point)

    def _between_vectors(self, function):
        ends, shapes = np.cumsum([operand.size for operand in self.operands]), self.entry.sized(self.entry.rows)
        return lambda point: as_vector(function(*map(jnp.reshape, jnp.split(point, ends[:-1]), shapes)))

    def exact(self, point):
        """The value and its Jacobian, and the loss's gradient and Hessian."""
        with jax.enable_x64():
            value, jacobian, hessian = wide(self._derivatives(wide(point)))
        return value, jacobian, np.cos(value) @ jacobian, hessian

    def value_and_gradient(self, point):
        return self.function(point), jax.grad(self.loss)(point)

    @functools.cached_property
    def compiled(self):
        return jax.jit(self.value_and_gradient).lower(self.point).compile()

    @functools.cached_property
    def _seams(self):
        results = jax.tree.leaves(jax.eval_shape(self.reference, *self.operands))
        ends = [np.cumsum([array.size for array in arrays]) for arrays in (results, self.operands)]
        assert ends[0][-1] != ends[1][-1] or len(results) == len(self.operands) == 1, "sizes must tell the two apart"
        return {each[-1]: each[:-1] for each in ends}

    def assert_close(self, actual, expected):
        """Cuts the vectors up again, so that each result and each operand's gradient is judged on its own scale."""

        def blocks(array, axis=0):
            if axis == array.ndim:
                return array
            return [blocks(part, axis + 1) for part in np.split(array, self._seams.get(array.shape[axis], []), axis)]

        assert_close(*jax.tree.map(blocks, wide((actual, expected))), TOLERANCE)


prepare = functools.cache(Case)


def fixture_over(entries):
    params = [pytest.param(one, id=one.function.__name__, marks=[pytest.mark.smoke] * one.smoke) for one in entries]
    return pytest.fixture(params=params, name="case")(lambda request: prepare(request.param))
