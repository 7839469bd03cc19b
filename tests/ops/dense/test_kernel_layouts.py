"""Packed and compressed kernels: their formats, their use in `dense`, and their checkpoints."""

import dataclasses
import functools
import itertools
from pathlib import Path

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from ops.dense.oracle import BF16, F32, oracle, small_integers, with_gradients
from support import assert_close, exempt_if, normal, run_native, seeded, targets, wide

import jax_xsmm as jx

DATA = Path(__file__).parents[2] / "data"

# Rows of x, then the kernel's shape.
SHAPES = [(1, 1, 1), (2, 5, 7), (7, 33, 17), (17, 64, 128), (1, 1030, 257), (100, 257, 1030), (2050, 15, 65)]
SHAPES += [(5, 4099, 33), (0, 5, 7), (5, 0, 7), (5, 7, 0)]

# Whole programs compile much faster than their operations one by one.
pack = jax.jit(jx.pack, static_argnames=["dtype", "gates"])
unpack = jax.jit(jx.unpack)


def is_empty(shape, *_):
    return 0 in shape


def pruned(seed, *shape, zeros=0.9):
    return np.where(np.random.default_rng(seed).random(shape) < zeros, 0, small_integers(seed + 1, *shape)).astype(BF16)


def panels_by_the_book(kernel, gates, interleave, padding=0):
    """The packed format as docs/formats.md gives it."""
    rows, width = kernel.shape[0], kernel.shape[1] // gates
    per_gate = max(-(-width // 16), 1)
    panels = np.full((gates * per_gate, max(-(-rows // interleave), 1), 16 * interleave), padding, kernel.dtype)
    c, k = np.indices(kernel.shape)
    gate, unit = np.divmod(k, max(width, 1))
    panels[gate * per_gate + unit // 16, c // interleave, unit % 16 * interleave + c % interleave] = kernel
    return panels


def compressed_by_the_book(kernel):
    """The compressed format as docs/formats.md gives it."""
    rows, columns = kernel.shape
    mask, values = np.zeros((max(-(-columns // 16), 1), max(rows, 1)), np.uint16), []
    for panel, row, bit in itertools.product(range(len(mask)), range(rows), range(16)):
        column = 16 * panel + bit
        if column < columns and kernel.view(np.uint16)[row, column] not in (0x0000, 0x8000):
            mask[panel, row] |= 1 << bit
            values.append(kernel.view(np.uint16)[row, column])
    return mask, np.array([*values, 0], np.uint16)


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()


@pytest.mark.no_kernel
@pytest.mark.parametrize(("dtype", "interleave"), [(F32, 1), (BF16, 2)])
@pytest.mark.parametrize(
    ("shape", "gates"), [((1, 1), 1), ((33, 17), 1), ((4, 32), 1), ((5, 68), 4), ((7, 15), 3), ((0, 5), 1), ((5, 0), 4)]
)
def test_the_packed_format(shape, gates, dtype, interleave):
    kernel = normal(0, *shape)
    packed, rounded = pack(kernel, dtype=dtype, gates=gates), np.asarray(kernel).astype(dtype)
    assert isinstance(packed, jx.PackedKernel) and (packed.shape, packed.dtype) == (shape, dtype)
    assert_same_bits(packed.panels, panels_by_the_book(rounded, gates, interleave))
    assert_same_bits(unpack(packed), rounded)


@pytest.mark.no_kernel
@seeded(examples=60)
@hypothesis.given(
    arrays(
        np.uint16,
        st.sampled_from([(1, 1), (5, 17), (0, 3), (3, 0)]),
        # Any bits, but often those of -0.0, a denormal, infinity and a signalling NaN.
        elements=st.sampled_from([0x8000, 0x0001, 0xFF80, 0x7F81]) | st.integers(0, 0xFFFF),
        fill=st.sampled_from([0, 0x3F80]),
    )
)
def test_the_compressed_format_holds_any_bits(bits):
    compressed = jx.compress(bits.view(BF16))
    assert isinstance(compressed, jx.CompressedKernel) and (compressed.shape, compressed.dtype) == (bits.shape, BF16)
    assert_same_bits((compressed.mask, compressed.values), compressed_by_the_book(bits.view(BF16)))
    restored, nan = np.asarray(unpack(compressed)), bits & 0x7FFF > 0x7F80
    np.testing.assert_array_equal(restored.view(np.uint16)[~nan], np.where(bits == 0x8000, 0, bits)[~nan])
    assert (restored.view(np.uint16)[nan] & 0x7FFF > 0x7F80).all()


@pytest.mark.no_kernel
def test_a_kernel_of_90_percent_zeros_takes_under_a_quarter_of_the_bytes():
    kernel = pruned(0, 257, 1030)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(jx.compress(kernel))) < kernel.nbytes / 4


@pytest.mark.no_kernel
def test_layouts_convert_into_each_other():
    kernel = pruned(0, 5, 17)
    assert_same_bits(jx.pack(jx.compress(kernel)), pack(kernel))
    assert_same_bits(jx.compress(pack(kernel)), jx.compress(kernel))
    assert_same_bits(jx.unpack(kernel), kernel)


@functools.cache
def packed_case(shape, x_type, stored, dtype, gates):
    """The kernel's padding is NaN, and its expected gradient's is zero."""
    (rows, inputs, outputs), interleave = shape, 2 if stored == BF16 else 1
    x, kernel = small_integers(0, rows, inputs, dtype=x_type), small_integers(1, inputs, outputs, dtype=stored)
    bias, cotangent = small_integers(2, outputs), small_integers(3, rows, outputs)
    layout = jax.tree.structure(jax.eval_shape(functools.partial(jx.pack, gates=gates), kernel))
    arguments = (x, layout.unflatten([panels_by_the_book(kernel, gates, interleave, np.nan)]), bias), cotangent
    y, (dx, dkernel, dbias) = oracle(x, kernel, bias, cotangent, "relu")
    gradients = dx.astype(x_type), layout.unflatten([panels_by_the_book(dkernel.astype(stored), gates, interleave)])
    layer = functools.partial(jx.dense, activation="relu", dtype=dtype, out_dtype=F32)
    return with_gradients(layer).lower(*arguments).compile(), arguments, (y, (*gradients, dbias))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("shape", "x_type", "stored", "dtype", "gates"),
    [
        *exempt_if(is_empty, [(shape, dtype, dtype, None, 1) for shape in SHAPES for dtype in (F32, BF16)]),
        *[((rows, 33, 68), *types, 1) for rows in (1, 50) for types in [(F32, BF16, None), (BF16, F32, BF16)]],
        *[((7, 33, 68), dtype, dtype, None, 4) for dtype in (F32, BF16)],
    ],
    ids=str,
)
def test_dense_with_a_packed_kernel_whose_padding_is_nan(backend, shape, x_type, stored, dtype, gates):
    compiled, arguments, expected = packed_case(shape, x_type, stored, dtype, gates)
    y, gradients = compiled(*arguments)
    assert_close((y, gradients), expected, 0)
    assert gradients[1].dtype == stored
    assert targets(compiled) or 0 in shape


@pytest.mark.parametrize(("packed_as", "cast_to"), [(F32, BF16), (BF16, F32)])
def test_a_packed_kernel_survives_a_cast_of_its_leaves(backend, packed_as, cast_to):
    x, kernel = small_integers(0, 7, 33, dtype=cast_to), small_integers(1, 33, 17, dtype=packed_as)
    cast = jax.tree.map(lambda leaf: leaf.astype(cast_to), pack(kernel))
    assert_close(jx.dense(x, cast, out_dtype=F32), wide(x) @ wide(kernel), 0)


def test_adam_trains_a_packed_kernel_as_it_trains_a_plain_one():
    x, target, kernel = normal(0, 50, 33), normal(1, 50, 17), normal(2, 33, 17, scale=0.2)
    optimiser = optax.chain(optax.clip_by_global_norm(0.01), optax.adamw(0.01))

    def train(layer, kernel):
        def step(state, _):
            kernel, moments = state
            loss, gradient = jax.value_and_grad(lambda kernel: ((layer(kernel) - target) ** 2).mean())(kernel)
            updates, moments = optimiser.update(gradient, moments, kernel)
            return (optax.apply_updates(kernel, updates), moments), loss

        (kernel, _), losses = jax.lax.scan(step, (kernel, optimiser.init(kernel)), length=10)
        return kernel, losses

    packed, losses = run_native(functools.partial(train, lambda k: jx.dense(x, k, activation="tanh")), pack(kernel))
    expected = jax.jit(functools.partial(train, lambda kernel: jnp.tanh(x @ kernel)))(kernel)
    assert_close((unpack(packed), losses), expected, 1e-4)
    assert losses[-1] < losses[0]


def test_gradients_pass_through_pack_and_unpack():
    x, kernel = small_integers(0, 7, 33), small_integers(1, 33, 17)
    gradient = run_native(jax.grad(lambda k: jx.dense(x, jx.pack(k)).sum() + jx.unpack(jx.pack(k)).sum()), kernel)
    assert_close(gradient, wide(x).T @ np.ones((7, 17)) + 1, 0)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_an_ensemble_of_packed_kernels_is_one_call(dtype):
    x, kernels = small_integers(0, 7, 33, dtype=dtype), small_integers(1, 3, 33, 17, dtype=dtype)
    packed = jax.vmap(pack)(kernels)
    compiled = jax.jit(jax.vmap(functools.partial(jx.dense, out_dtype=F32), (None, 0))).lower(x, packed).compile()
    assert_close(compiled(x, packed), wide(x) @ wide(kernels), 0)
    assert targets(compiled) == ["dense_forward"]


@jax.jit
def compressed_layer(x, kernel, bias, cotangent):
    layer = with_gradients(lambda x, bias: jx.dense(x, kernel, bias, activation="relu", out_dtype=F32))
    return layer((x, bias), cotangent)


@functools.cache
def compressed_case(shape, zeros, x_type):
    rows, inputs, outputs = shape
    x, kernel = small_integers(0, rows, inputs, dtype=x_type), pruned(1, inputs, outputs, zeros=zeros)
    bias, cotangent = small_integers(3, outputs), small_integers(4, rows, outputs)
    y, (dx, _, dbias) = oracle(x, kernel, bias, cotangent, "relu")
    arguments = x, jx.compress(kernel), bias, cotangent
    return compressed_layer.lower(*arguments).compile(), arguments, (y, (dx.astype(x_type), dbias))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("shape", "zeros", "x_type"),
    [
        *exempt_if(is_empty, [(shape, 0.5, BF16) for shape in SHAPES]),
        *[((1, 1030, 257), zeros, BF16) for zeros in (0, 0.9, 0.999, 1)],
        *[((rows, 33, 17), 0.5, F32) for rows in (1, 7)],
    ],
    ids=str,
)
def test_dense_with_a_compressed_kernel(backend, shape, zeros, x_type):
    compiled, arguments, expected = compressed_case(shape, zeros, x_type)
    assert_close(compiled(*arguments), expected, 0)
    assert targets(compiled) or 0 in shape


@pytest.mark.no_kernel
def test_a_compressed_kernel_is_never_expanded_by_xla():
    compiled, _, _ = compressed_case((1, 1030, 257), 0.9, BF16)
    assert targets(compiled)
    assert compiled.memory_analysis().temp_size_in_bytes < 1030 * 257 / 8


def test_vmap_and_jvp_with_a_compressed_kernel():
    x, kernel = small_integers(0, 33, 5), pruned(1, 33, 17, zeros=0.5)
    layer = jax.vmap(functools.partial(jx.dense, kernel=jx.compress(kernel)), 1)
    expected = wide(x).T @ wide(kernel)
    assert_close(run_native(lambda x: jax.jvp(layer, (x,), (2 * x,)), x), (expected, 2 * expected), 0)


def with_mask(kernel, change):
    return dataclasses.replace(kernel, mask=change(np.array(kernel.mask)))


def with_one_bit_flipped(mask):
    mask[-2, -1] ^= 1
    return mask


CORRUPTIONS = {
    "all_set": lambda kernel: with_mask(kernel, lambda mask: mask | 0xFFFF),
    "all_clear": lambda kernel: with_mask(kernel, np.zeros_like),
    "one_bit": lambda kernel: with_mask(kernel, with_one_bit_flipped),
    "short_values": lambda kernel: dataclasses.replace(kernel, values=np.asarray(kernel.values)[:-1]),
    "long_values": lambda kernel: dataclasses.replace(kernel, values=np.tile(np.asarray(kernel.values), 2)),
}
forward = jax.jit(jx.dense)
backward = jax.jit(jax.grad(lambda x, kernel: jx.dense(x, kernel).sum()))


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("call", [forward, backward], ids=["forward", "backward"])
def test_a_mask_that_disagrees_with_its_values_stops_the_call(backend, call, corruption):
    _, (x, kernel, _, _), _ = compressed_case((1, 1030, 257), 0.9, BF16)
    # JAX reports a failed call as either type, depending on how it was dispatched.
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="mask"):
        call(x, CORRUPTIONS[corruption](kernel)).block_until_ready()
    assert np.isfinite(wide(call(x, kernel))).all()


@pytest.mark.no_kernel
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_unpack_refuses_a_mask_that_disagrees_with_its_values(corruption):
    kernel = CORRUPTIONS[corruption](jx.compress(pruned(0, 5, 17, zeros=0.5)))
    with pytest.raises(ValueError, match="mask.*values"):
        jx.unpack(kernel)
    assert np.isnan(wide(unpack(kernel))).all()  # Traced, it cannot raise.


def test_mask_bits_in_the_padding_reach_no_result(backend):
    x, kernel = small_integers(0, 7, 5, dtype=BF16), pruned(1, 5, 17, zeros=0.5)
    padded = np.concatenate([kernel, np.full((5, 15), np.nan, BF16)], axis=1)
    compressed = jx.CompressedKernel(*compressed_by_the_book(padded), kernel.shape)
    assert_close(forward(x, compressed), wide(x) @ wide(kernel), 0)
    assert_close(backward(x, compressed), np.ones((7, 17)) @ wide(kernel).T, 0)


def saved_kernel(rows=5, columns=36):
    """What the files in data/ hold. They stand for users' checkpoints: add files for a new version, and keep these."""
    index = np.arange(rows * columns).reshape(rows, columns)
    return np.where(index % 7 < 3, index - 90, 0).astype(BF16)


FORMATS = {
    "packed_float32": lambda kernel: pack(kernel, dtype=F32),
    "packed_bfloat16_gates4": lambda kernel: pack(kernel, gates=4),
    "compressed": jx.compress,
}


@pytest.mark.parametrize("name", FORMATS)
def test_saved_files_of_version_1_still_load(backend, name):
    kernel, saved = saved_kernel(), (DATA / f"{name}_v1.msgpack").read_bytes()
    restored = serialization.from_bytes(FORMATS[name](np.zeros_like(kernel)), saved)
    assert_close((unpack(restored), forward(np.eye(5, dtype=F32), restored)), (kernel, kernel), 0)
    assert_same_bits(restored, FORMATS[name](kernel))


def through_flax(tree, target, directory):
    return serialization.from_bytes(target, serialization.to_bytes(tree))


def through_orbax(tree, target, directory):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "checkpoint", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(directory / "checkpoint", target)


@pytest.mark.no_kernel
@pytest.mark.parametrize("round_trip", [through_flax, through_orbax])
def test_checkpoints_round_trip(round_trip, tmp_path):
    kernels = {"usual": saved_kernel(), "zeros": np.zeros((5, 36), BF16), "empty": saved_kernel(0, 0)}
    tree = {name: {case: store(kernel) for case, kernel in kernels.items()} for name, store in FORMATS.items()}
    assert_same_bits(round_trip(tree, jax.tree.map(jnp.zeros_like, tree), tmp_path), tree)


@pytest.mark.no_kernel
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("round_trip", [through_flax, through_orbax])
def test_an_unknown_version_is_an_error(round_trip, name, tmp_path):
    kernel = FORMATS[name](saved_kernel())
    future = {key.replace("_v1_", "_v2_"): leaf for key, leaf in serialization.to_state_dict(kernel).items()}
    with pytest.raises(ValueError, match="_v[12]_5x36"):
        round_trip({"kernel": future}, {"kernel": kernel}, tmp_path)


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    ("saved", "target"),
    [
        (lambda: pack(saved_kernel(5, 36)), lambda: pack(saved_kernel(6, 35))),
        (lambda: pack(saved_kernel(5, 60)), lambda: pack(saved_kernel(5, 60), gates=4)),
        (lambda: jx.compress(np.zeros((5, 36), BF16)), lambda: jx.compress(np.zeros((5, 35), BF16))),
    ],
    ids=["packed_shape", "gates", "compressed_shape"],
)
@pytest.mark.parametrize("round_trip", [through_flax, through_orbax])
def test_another_layout_with_arrays_of_the_same_shape_is_an_error(round_trip, saved, target, tmp_path):
    assert [leaf.shape for leaf in jax.tree.leaves(saved())] == [leaf.shape for leaf in jax.tree.leaves(target())]
    with pytest.raises(ValueError, match="_v1_"):
        round_trip({"kernel": saved()}, {"kernel": target()}, tmp_path)


def dense_with(kernel, **changes):
    return jx.dense(np.ones((2, 5), BF16), dataclasses.replace(kernel, **changes))


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda kernel: jx.pack(kernel[0]), ValueError, r"kernel .*two axes.*\(36,\)"),
        (lambda kernel: jx.pack(kernel, gates=5), ValueError, "gates .*36.*5"),
        (lambda kernel: jx.pack(kernel, gates=0), ValueError, "gates .*0"),
        (lambda kernel: jx.pack(kernel, dtype="float16"), TypeError, "dtype .*float16"),
        (lambda kernel: jx.pack(kernel.astype("int8")), TypeError, "dtype .*int8"),
        (lambda kernel: jx.compress(kernel.astype(F32)), TypeError, "kernel .*bfloat16.*float32"),
        (lambda kernel: jx.compress(kernel[None]), ValueError, r"kernel .*two axes.*\(1, 5, 36\)"),
        (jax.jit(jx.compress), TypeError, "kernel .*outside jit"),
        (lambda kernel: jx.unpack({"kernel": kernel}), TypeError, "kernel .*dict"),
        (lambda kernel: jx.dense(np.ones((2, 6), BF16), pack(kernel)), ValueError, r"x .*5.*\(2, 6\)"),
        (lambda kernel: dense_with(pack(kernel), panels=kernel), ValueError, r"kernel.panels .*\(3, 3, 32\)"),
        (lambda kernel: dense_with(jx.compress(kernel), mask=kernel), ValueError, r"kernel.mask .*\(3, 5\)"),
        (lambda kernel: dense_with(jx.compress(kernel), values=kernel[0]), TypeError, "kernel .*uint16"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(saved_kernel())
