"""Hand-made calls of the targets: a malformed one gets an error, and none brings the process down."""

import copy
import dataclasses
import functools
import random
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, normal, wide
from support.every_target import (
    attention_inputs,
    attention_step,
    blocks_inputs,
    blocks_step,
    epilogue_inputs,
    epilogue_step,
    inputs,
    random_inputs,
    random_step,
    row_norm_inputs,
    row_norm_step,
    scans_inputs,
    scans_step,
    shared_input_step,
    shift_step,
    tangent_inputs,
    tangent_step,
    training_step,
    window_inputs,
    window_step,
)

import jax_xsmm as jx
from jax_xsmm import _extension

# JAX reports a failed call as either type, depending on how it was dispatched.
FAILURE = jax.errors.JaxRuntimeError, ValueError
NATIVE_TYPES = [np.float32, jnp.bfloat16, np.int32, np.uint32, np.uint16, np.int8, np.uint8, bool]
FOREIGN_TYPES = [np.float16, np.int16, np.complex64, jnp.float8_e4m3fn]
every_target = pytest.mark.parametrize("target", _extension.targets())


@dataclasses.dataclass
class Buffer:
    name: str
    shape: list
    dtype: type

    def junk(self):
        """Any values must be safe. Zeros keep a compressed kernel's mask from stopping the call early."""
        values = np.random.default_rng(0).integers(-2, 9, self.shape)
        return (values * (self.name != "kernel_mask")).astype(self.dtype)


@dataclasses.dataclass
class Call:
    target: str
    operands: list
    results: list
    attributes: dict

    @property
    def buffers(self):
        return self.operands + self.results

    def run(self):
        names = {side: ",".join(buffer.name for buffer in getattr(self, side)) for side in ("operands", "results")}
        attributes = {name: value for name, value in (names | self.attributes).items() if value is not None}
        results = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in self.results]
        call = functools.partial(jax.ffi.ffi_call(f"jax_xsmm_{self.target}", results), **attributes)
        return jax.block_until_ready(jax.jit(call)(*(buffer.junk() for buffer in self.operands)))


@functools.cache
def well_formed_calls():
    """The calls that a training step lowers to, with one more group axis."""
    calls, lowering = [], jax.ffi.ffi_lowering

    def buffers(names, avals):
        named = zip(names.split(","), avals)
        return [Buffer(name, [1, 1] if name == "kernel_values" else [1, *one.shape], one.dtype) for name, one in named]

    def recording(target, **options):
        def lower(ctx, *values, **attributes):
            rest = attributes | {"groups": attributes["groups"] + 1}
            sides = buffers(rest.pop("operands"), ctx.avals_in), buffers(rest.pop("results"), ctx.avals_out)
            calls.append(Call(target.removeprefix("jax_xsmm_"), *sides, rest))
            return lowering(target, **options)(ctx, *values, **attributes)

        return lower

    with mock.patch.object(jax.ffi, "ffi_lowering", recording):
        jax.jit(training_step(jx)).lower(*inputs())
        jax.jit(window_step(jx)).lower(*window_inputs())
        jax.jit(row_norm_step(jx)).lower(*row_norm_inputs())
        jax.jit(epilogue_step(jx)).lower(*epilogue_inputs())
        jax.jit(shift_step(jx)).lower(*epilogue_inputs())
        jax.jit(shared_input_step(jx)).lower(*epilogue_inputs())
        jax.jit(attention_step(jx)).lower(*attention_inputs())
        jax.jit(scans_step(jx)).lower(*scans_inputs())
        jax.jit(blocks_step(jx)).lower(*blocks_inputs())
        jax.jit(tangent_step(jx)).lower(*tangent_inputs())
        jax.jit(random_step(jx)).lower(*random_inputs())
    return calls


def calls_of(target):
    return [copy.deepcopy(call) for call in well_formed_calls() if call.target == target]


def wrong_rank(call, rng):
    shape = rng.choice(call.buffers).shape
    rng.choice([shape.pop, shape.clear, lambda: shape.append(1)])()


def wrong_size(call, rng):
    shape = rng.choice(call.buffers).shape
    axis = rng.randrange(call.attributes["groups"], len(shape))
    if call.target == "random_bits":  # Any number of words is valid.
        shape[-2] += 1
    elif "geometry" in call.attributes:  # Any sizes in space are valid, and XLA drops a call whose one result is empty.
        shape[-1] += 1
    elif call.target == "conv_chain":  # Any windows and any size of x are valid, but "layers" fixes that of y.
        call.results[0].shape[rng.randint(-4, -1)] += 1
    elif call.target.startswith("attention"):  # XLA drops a call whose results are empty, and masks broadcast.
        shape[axis] += 20
    elif len(call.results) == 1 and shape is call.results[0].shape:  # Emptied, it would be dropped likewise.
        shape[axis] += 1
    else:
        shape[axis] = rng.choice([0, shape[axis] + 1])


def wrong_group_size(call, rng):
    rng.choice(call.operands).shape[0] = rng.choice([0, 2])


def wrong_type(call, rng):
    buffer = rng.choice(call.buffers)
    buffer.dtype = rng.choice([*FOREIGN_TYPES, np.uint32 if buffer.dtype == bool else bool])


def wrong_name(call, rng):
    buffer = rng.choice(call.buffers)
    buffer.name = rng.choice(["", buffer.name.upper(), buffer.name + " ", buffer.name + ",", "é" * 300])


def repeated_buffer(call, rng):
    side = rng.choice([call.operands, call.results])
    side.append(rng.choice(side))


def wrong_list_of_names(call, rng):
    call.attributes[rng.choice(["operands", "results"])] = rng.choice([None, "", "," * 40, np.int64(1)])


def missing_or_mistyped_attribute(call, rng):
    name = rng.choice(sorted(call.attributes))
    call.attributes[name] = rng.choice([None, "1", np.int32(1), np.float64(1), True, np.ones(2, np.float32)])


def attribute_out_of_range(call, rng):
    name = rng.choice(
        sorted(call.attributes.keys() & {"groups", "activation", "compute", "cell", "post_ops", "geometry"})
    )
    code = rng.choice([-1, 40, 2**32, 2**32 + 1, -(2**63), 2**63 - 1])
    call.attributes[name] = np.array([code], np.int64) if name in ("post_ops", "geometry") else np.int64(code)


FAULTS = [
    wrong_rank,
    wrong_size,
    wrong_group_size,
    wrong_type,
    wrong_name,
    repeated_buffer,
    wrong_list_of_names,
    missing_or_mistyped_attribute,
    attribute_out_of_range,
]


def refusal(call):
    """The error's text, or None if the call ran."""
    try:
        call.run()
    except FAILURE as error:
        return str(error)


@pytest.mark.sampled(3)
@every_target
def test_the_calls_that_are_spoilt_below_run_as_they_are(target):
    assert {refusal(call) for call in calls_of(target)} == {None}


@every_target
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.sampled(8)
def test_a_malformed_call_gets_an_error(target, fault):
    rng = random.Random(target + fault.__name__)
    for _ in range(4):
        call = rng.choice(calls_of(target))
        fault(call, rng)
        assert "jax_xsmm: " in (refusal(call) or ""), call


def drop_a_buffer(call, rng):
    side = rng.choice([call.operands, call.results])
    if len(side) > 1:
        side.remove(rng.choice(side))


def another_native_type(call, rng):
    rng.choice(call.buffers).dtype = rng.choice(rng.choice([NATIVE_TYPES, NATIVE_TYPES[:2], NATIVE_TYPES[:2]]))


def another_code(call, rng):
    name = rng.choice(sorted(call.attributes))
    if name != "groups" and isinstance(call.attributes[name], np.int64):
        call.attributes[name] = np.int64(rng.randrange(2 if name == "compute" else 6))


def resize_everywhere(call, rng):
    old, new = rng.choice(rng.choice(call.buffers).shape), rng.choice([0, 1, 2, 5])
    for buffer in call.buffers:
        buffer.shape = [new if size == old else size for size in buffer.shape]


@every_target
@pytest.mark.sampled(8)
def test_unusual_calls_run_or_get_an_error(target):
    """The handlers accept more than the Python side ever asks for."""
    rng, refusals = random.Random(target), []
    for _ in range(30):
        call = rng.choice(calls_of(target))
        for change in rng.choices([drop_a_buffer, another_native_type, another_code, resize_everywhere], k=2):
            change(call, rng)
        refusals.append(refusal(call))
    assert None in refusals
    assert all("jax_xsmm: " in text for text in refusals if text)


@jax.jit
def value_and_input_gradient(x, kernel):
    y, pullback = jax.vjp(lambda x: jx.dense(x, kernel, out_dtype=np.float32), x)
    return y, *pullback(jnp.ones_like(y))


def sparse_kernel():
    kernel = np.random.default_rng(0).integers(-3, 4, (70, 37))
    return np.where(kernel % 2, kernel, 0).astype(jnp.bfloat16)


def test_a_compressed_kernel_with_flipped_bits_raises_or_means_what_it_unpacks_to(backend):
    rng, kernel, outcomes = np.random.default_rng(0), jx.compress(sparse_kernel()), set()
    x = rng.integers(-3, 4, (5, 70)).astype(np.float32)
    for _ in range(40):
        mask = np.array(kernel.mask)
        for place in rng.integers(mask.size, size=2):
            mask.flat[place] ^= 1 << int(rng.integers(16))
        corrupted = dataclasses.replace(kernel, mask=mask)
        consistent = np.unpackbits(mask.view(np.uint8)).sum() + 1 == kernel.values.size
        outcomes.add(consistent)
        if consistent:
            plain = wide(jx.unpack(corrupted))
            assert_close(value_and_input_gradient(x, corrupted), (x @ plain, np.ones((5, 37)) @ plain.T), 0)
        else:
            with pytest.raises(FAILURE, match="mask"):
                jax.block_until_ready(value_and_input_gradient(x, corrupted))
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    "layout, field, corrupt",
    [
        (jx.pack, "panels", lambda panels: panels[:-1]),
        (jx.pack, "panels", lambda panels: panels[:, :-1]),
        (jx.pack, "panels", lambda panels: panels.ravel()),
        (jx.pack, "panels", lambda panels: panels.view(np.uint16)),
        (jx.pack, "panels", lambda panels: None),
        (jx.pack, "shape", lambda shape: (70, 3700)),
        (jx.pack, "shape", lambda shape: (70, -1)),
        (jx.pack, "gates", lambda gates: 0),
        (jx.pack, "gates", lambda gates: 3),
        (jx.pack, "interleave", lambda interleave: 0),
        (jx.pack, "interleave", lambda interleave: 1),
        (jx.compress, "mask", lambda mask: mask[:-1]),
        (jx.compress, "mask", lambda mask: mask.T),
        (jx.compress, "mask", lambda mask: mask.astype(np.int32)),
        (jx.compress, "values", lambda values: values[:0]),
        (jx.compress, "values", lambda values: values[None]),
        (jx.compress, "values", lambda values: values.view(jnp.bfloat16)),
        (jx.compress, "shape", lambda shape: (70, 3700)),
    ],
)
def test_a_stored_kernel_whose_parts_disagree_is_named_while_tracing(layout, field, corrupt):
    kernel = layout(sparse_kernel())
    corrupted = dataclasses.replace(kernel, **{field: corrupt(getattr(kernel, field))})
    with pytest.raises((TypeError, ValueError), match="kernel"):
        jax.eval_shape(lambda x: jx.dense(x, corrupted), normal(0, 5, 70))
