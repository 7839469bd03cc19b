"""Arguments that JAX itself would convert in surprising ways."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from support import assert_close, normal, without_kernels

import jax_xsmm as jx

both = pytest.mark.parametrize(
    "library", [pytest.param(jx, id="native"), without_kernels(jx.reference, id="reference")]
)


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


@pytest.mark.no_kernel
def test_an_empty_part_leaves_a_huge_mean_alone():
    part = jx.Statistics(jnp.array([3e19]), jnp.array([2.0]), jnp.array([5.0]))
    assert_close(jx.merge_statistics([part, jax.tree.map(jnp.zeros_like, part)]), part, 0)


def test_a_symbolic_size_may_be_mapped():
    function = jax.jit(jax.vmap(lambda x: jx.batch_norm(x)[0]))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("members, 4, 3"), jnp.float32)
    exported = jax.export.export(function, disabled_checks=jx.export_checks())(spec)
    assert_close(exported.call(normal(0, 5, 4, 3)), function(normal(0, 5, 4, 3)), 0)


@pytest.mark.no_kernel
def test_counts_below_one_are_weights_too():
    parts = [jx.Statistics(1.0, 1.0, 0.25), jx.Statistics(3.0, 1.0, 0.25)]
    assert_close(jx.merge_statistics(parts), jx.Statistics(2.0, 2.0, 0.5), 0)


@both
@pytest.mark.parametrize("one", [1, 1.0, np.float32(1), np.int64(1)])
def test_an_alpha_of_one_keeps_integer_sums_exact(library, one):
    a = np.full((1, 1, 2001), 127, np.int8)
    assert int(library.brgemm(a, a.mT, alpha=one, out_dtype=np.int32)[0, 0]) == 2001 * 127**2


def test_options_may_be_numpy_integers():
    kernel, x = normal(0, 3, 8), normal(1, 2, 3, 4)
    assert_close(jx.pack(kernel, gates=np.int64(4)), jx.pack(kernel, gates=4), 0)
    assert "gates1_" in jax.tree_util.keystr(jax.tree.leaves_with_path(jx.pack(kernel, gates=True))[0][0])
    assert_close(jx.batch_statistics(x, axis=np.array([0, 2])), jx.batch_statistics(x, axis=(0, 2)), 0)


REAL, COMPLEX = np.ones((2, 2), np.float32), np.full((2, 2), 1j, np.complex64)


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    "call",
    [
        lambda: jx.dense(COMPLEX, REAL, out_dtype=np.float32),
        lambda: jx.brgemm(COMPLEX[None], REAL[None], out_dtype=np.float32),
        lambda: jx.pack(COMPLEX, dtype=np.float32),
        lambda: jx.batch_norm(REAL, statistics=jx.Statistics(COMPLEX[0], REAL[0])),
        lambda: jx.rnn(COMPLEX, REAL, REAL, initial_state=REAL[0]),
    ],
)
def test_an_imaginary_part_is_never_dropped(call):
    with pytest.raises(TypeError, match="imaginary part"):
        call()


@pytest.mark.no_kernel
def test_an_array_that_jax_refuses_is_named_with_its_type():
    with pytest.raises(TypeError, match="x must be an array, got ndarray of >f4"):
        jx.dense(REAL.astype(">f4"), REAL)


@pytest.mark.no_kernel
def test_compressing_a_constant_inside_jit_says_what_to_do():
    kernel = jnp.ones((2, 2), jnp.bfloat16)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: jx.dense(x, jx.compress(kernel)))(REAL)


@both
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_resets_and_lengths_may_be_any_numbers(library, dtype):
    arrays = normal(0, 3, 4, 2), normal(1, 2, 3), normal(2, 3, 3)
    resets, lengths = np.array([[0, 1, 0, 0], [0, 0, -2, 0], [1, 0, 0, 3]]), np.array([4, 3, 0])
    expected = library.rnn(*arrays, resets=resets != 0, lengths=lengths)

    def layer(resets, lengths):
        return library.rnn(*arrays, resets=resets, lengths=lengths)

    for function in layer, jax.jit(layer), jax.jit(lambda resets, lengths: layer(resets, list(lengths))):
        assert_close(function(resets.astype(dtype), lengths.astype(dtype)), expected, 1e-6)


def test_float_resets_and_lengths_have_no_gradient():
    def loss(flags, x):
        return jx.rnn(x, None, normal(0, 3, 3), resets=flags[0], lengths=flags[1])[0].sum()

    flags = jnp.eye(2, 4), jnp.array([4.0, 2.0])
    assert_close(jax.jit(jax.grad(loss, (0, 1)))(flags, normal(1, 2, 4, 3))[0], jax.tree.map(np.zeros_like, flags), 0)


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("setting", "x", "kernel"), [(jax.debug_nans, np.inf, 0), (jax.debug_infs, 1e30, 1e30)], ids=["nan", "inf"]
)
def test_debugging_finds_what_the_layer_itself_makes(wrap, setting, x, kernel):
    operands = np.float32([[x]]), np.float32([[kernel]])
    with setting(), pytest.raises(FloatingPointError):
        jax.block_until_ready(wrap(jx.dense)(*operands))


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    ("name", "shapes"),
    [("dense", [(4, 3), (3, 3)]), ("gru", [(2, 4, 3), (3, 9), (3, 9)]), ("brgemm", [(2, 4, 3), (2, 3, 3)])],
)
def test_a_default_algorithm_reaches_every_product_and_a_plain_precision_changes_nothing(name, shapes):
    operands = [normal(0, *shape) for shape in shapes]
    step = jax.jit(jax.grad(lambda operands: jnp.sin(jax.tree.leaves(getattr(jx, name)(*operands))[0]).sum()))
    with jax.default_matmul_precision("bfloat16"):
        assert "jax_xsmm_" in step.lower(operands).as_text()
    with jax.default_matmul_precision("BF16_BF16_F32"):
        products = [line for line in step.lower(operands).as_text().splitlines() if "stablehlo.dot_general" in line]
        (entry,) = jx.explain(getattr(jx, name), *operands)
    assert products and all("lhs_precision_type = bf16" in product for product in products)
    assert not entry.native and "BF16_BF16_F32" in entry.reason


def test_checkify_finds_a_layers_nan_in_the_next_step_of_jaxs_own():
    checked = checkify.checkify(lambda x, kernel: jnp.sin(jx.dense(x, kernel)), checkify.float_checks)
    assert "nan" in jax.jit(checked)(np.float32([[np.inf]]), np.float32([[0]]))[0].get()


@functools.cache
def gradient_of_bias(name):
    """For a cotangent that has these values 2,048 rows apart."""

    def gradient(values):
        dy = jnp.pad(values[:, None], [(0, 0), (0, 2047)]).reshape(-1, 1)
        layers = {
            "dense": lambda bias: jx.dense(dy, jnp.ones((1, 1)), bias),
            "batch_norm": lambda bias: jx.batch_norm(dy, None, bias)[0],
        }
        return jax.vjp(layers[name], jnp.zeros(1))[1](dy)[0][0]

    return jax.jit(gradient)


@pytest.mark.parametrize("name", ["dense", "batch_norm"])
def test_a_bias_gradient_is_summed_in_float32_only_over_rows_that_are_near(backend, name):
    assert gradient_of_bias(name)(np.float32([1e8, 1, -1e8, 1])) == 2
