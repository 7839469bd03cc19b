"""What every test file needs: seeded inputs, a scale-aware comparison, and proof that a kernel ran."""

import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest


def normal(seed, *shape, dtype=jnp.float32, scale=1.0):
    return jnp.asarray(scale * np.random.default_rng(seed).standard_normal(shape), dtype)


def seeded(examples):
    """Settings for a property test. Every backend gets the same examples, so that they share the compiled programs."""
    settings = hypothesis.settings(
        max_examples=examples, derandomize=True, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    return lambda test: hypothesis.seed(0)(settings(test))


def wide(tree):
    return jax.tree.map(lambda array: np.asarray(array).astype(complex if np.iscomplexobj(array) else float), tree)


def assert_close(actual, expected, tolerance):
    """Each leaf has the expected shape, and no error above `tolerance` times the leaf's largest finite value."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(wide(actual)), jax.tree.leaves(wide(expected))):
        where = jax.tree_util.keystr(path)
        assert ours.shape == theirs.shape, where
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * largest, err_msg=where)


def targets(compiled):
    """The native calls of a compiled program, in order, without the `jax_xsmm_` prefix."""
    return re.findall(r'custom_call_target="jax_xsmm_(\w+)"', compiled.as_text())


def buffers(text):
    """The names of all operands and results of the native calls in a program's text."""
    return {name for names in re.findall(r'(?:operands|results) = \\?"([\w,]+)', text) for name in names.split(",")}


def run_native(function, *args):
    """Jits and runs `function`, and fails unless the compiled program calls a kernel."""
    compiled = jax.jit(function).lower(*args).compile()
    assert targets(compiled), "no native kernel in the program"
    return compiled(*args)


def on_mesh(kind):
    return jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (kind, kind)))


def without_kernels(*values, **options):
    """Parameters of a test with which no kernel need run."""
    return pytest.param(*values, marks=pytest.mark.no_kernel, **options)


def exempt_if(condition, cases):
    """Marks the tuples of parameters for which `condition` holds as needing no kernel."""
    return [without_kernels(*case) if condition(*case) else case for case in cases]
