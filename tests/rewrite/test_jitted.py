"""A jitted function stays jitted, with all that `jit` was told."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from rewrite.checks import KERNEL, X, assert_alike, compilations, layer
from support import targets

import jax_xsmm as jx

pytestmark = pytest.mark.smoke


def test_static_arguments_donation_and_a_changing_float():
    @functools.partial(jax.jit, static_argnames=("times", "name"), donate_argnames="x")
    def function(rate, times, kernel, x, name):
        for _ in range(times + len(name)):
            x = rate * layer(kernel, x)
        return x

    accelerated, kernel = jx.accelerate(function), jnp.asarray(KERNEL)
    for call in (lambda f, rate, x: f(rate, 1, kernel, x, "a"), lambda f, rate, x: f(rate, 1, kernel, x=x, name="")):
        assert_alike(call(accelerated, 0.5, x := jnp.array(X)), call(function, 0.5, jnp.array(X)))
        assert x.is_deleted() and not kernel.is_deleted()
        x = jnp.array(X)
        with compilations() as compiled:
            call(accelerated, 0.25, x)
        assert not compiled
    with compilations() as compiled:
        assert targets(accelerated.lower(0.5, 2, kernel, X, "a").compile()) == ["dense_forward"] * 3
    assert compiled
    assert accelerated.eval_shape(0.5, 2, kernel, X, "a").shape == X.shape


@pytest.mark.parametrize("static", [None, (), np.int64(2), (np.int64(2), "a"), 2.0], ids=repr)
def test_static_arguments_of_any_kind_beside_empty_ones(static):
    @functools.partial(jax.jit, static_argnums=1, donate_argnums=4)
    def function(empty, setting, nothing, kept, x):
        assert repr(setting) == repr(static)
        return kept + x

    lowered = jx.accelerate(function).lower({}, static, None, X, X)
    assert [leaf.donated for leaf in jax.tree.leaves(lowered.args_info)] == [False, True]


def test_an_argument_that_is_none_at_first():
    accelerated = jx.accelerate(jax.jit(lambda name, x, state: x, static_argnums=0, donate_argnums=2))
    assert accelerated.eval_shape(None, X, None).shape == X.shape
    assert [leaf.donated for leaf in jax.tree.leaves(accelerated.lower("a", X, X).args_info)] == [False, True]


def test_shardings():
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)
    whole, rows, columns = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("a"), jax.P(None, "b")))
    function = jax.jit(layer, in_shardings=(whole, rows), out_shardings=columns)
    ours, theirs = (one.lower(KERNEL, X).compile() for one in (jx.accelerate(function), function))
    assert targets(ours)
    for own, other in zip(*(jax.tree.leaves((one.input_shardings, one.output_shardings)) for one in (ours, theirs))):
        assert own.is_equivalent_to(other, 2)
    assert_alike(ours(KERNEL, X), theirs(KERNEL, X))


def test_compiler_options_are_never_dropped():
    """JAX refuses to trace a function that has them. They belong on a jit round the accelerated function."""
    options = {"xla_embed_ir_in_executable": True}
    with pytest.raises(ValueError, match="top-level"):
        jx.accelerate(jax.jit(layer, compiler_options=options))(KERNEL, X)
    assert targets(jax.jit(jx.accelerate(layer), compiler_options=options).lower(KERNEL, X).compile())


def test_under_transformations():
    function = jax.jit(lambda x, power: (layer(KERNEL, x) ** power).sum(), static_argnums=1)
    assert_alike(
        *(
            jax.jit(jax.vmap(jax.grad(one), (0, None)), static_argnums=1)(X, 2)
            for one in (jx.accelerate(function), function)
        )
    )
