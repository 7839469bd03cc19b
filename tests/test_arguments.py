"""Arguments that JAX itself would convert in surprising ways."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, normal

import jax_xsmm as jx

both = pytest.mark.parametrize("library", [jx, jx.reference], ids=["native", "reference"])


@both
def test_64_bit_lengths_are_clamped_not_wrapped(library):
    arrays = normal(0, 3, 4, 2), normal(1, 2, 3), normal(2, 3, 3)
    huge = np.array([2**32, np.iinfo(np.int64).max, -(2**32) + 1])
    assert_close(library.rnn(*arrays, lengths=huge), library.rnn(*arrays, lengths=np.array([4, 4, 0])), 0)
    with pytest.raises(ValueError, match="lengths"):
        library.rnn(*arrays, lengths=[2**64, 1, 1])


@both
def test_a_weakly_typed_operand_takes_the_type_of_the_other(library):
    weak, ones = jnp.full((1, 1, 40), 1.003), jnp.ones((1, 40, 1), jnp.bfloat16)
    assert library.brgemm(weak, ones, out_dtype=jnp.float32) == 40


@both
def test_an_empty_batch_ignores_alpha(library):
    assert not library.brgemm(jnp.ones((0, 2, 3)), jnp.ones((0, 3, 4)), alpha=jnp.inf).any()


def test_an_empty_part_leaves_a_huge_mean_alone():
    part = jx.Statistics(jnp.array([3e19]), jnp.array([2.0]), jnp.array([5.0]))
    assert_close(jx.merge_statistics([part, jax.tree.map(jnp.zeros_like, part)]), part, 0)


def test_a_symbolic_size_may_be_mapped():
    function = jax.jit(jax.vmap(lambda x: jx.batch_norm(x)[0]))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("members, 4, 3"), jnp.float32)
    exported = jax.export.export(function, disabled_checks=jx.export_checks())(spec)
    assert_close(exported.call(normal(0, 5, 4, 3)), function(normal(0, 5, 4, 3)), 0)
