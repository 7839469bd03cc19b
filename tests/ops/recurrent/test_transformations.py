"""What the contracts leave to the recurrent layers: mapped lengths and resets, NaN in the padding, and carries."""

import concurrent.futures
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ops.recurrent import oracle as recurrent_oracle
from ops.recurrent.cases import BOTH_PASSES, MAIN_CELLS, Case, compile_native, solved, training, with_gradients
from support import assert_close, normal, on_mesh, run_native, wide

import jax_xsmm as jx

MEMBERS = 3
DATA = ("x", "initial_state", "lengths", "resets")
WEIGHTS = ("kernel", "recurrent_kernel", "bias", "recurrent_bias")


def ragged(cell, precision="float32", **fields):
    return Case(cell, precision, lengths=True, resets=True, **fields)


def stack(trees, axis=0):
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *trees)


def member(case, mapped, seed):
    """Arguments that differ from member to member only in the names that are mapped."""
    arrays, masks = (
        {name: make(seed if name in mapped else 0)[name] for name in make(0)} for make in (case.arrays, case.masks)
    )
    return arrays, masks, case.cotangents(masks, seed)


def gather(dictionaries, mapped, axis, shared):
    """Stacks the mapped entries, and combines the others by `shared`."""
    entries = {name: [each[name] for each in dictionaries] for name in dictionaries[0]}
    return {name: stack(all_, axis) if name in mapped else shared(all_) for name, all_ in entries.items()}


def total(trees):
    return jax.tree.map(lambda *leaves: sum(leaves), *trees)


@functools.cache
def mapped_problem(case, mapped, axis):
    members = [member(case, mapped, seed) for seed in range(MEMBERS)]
    arrays, masks, cotangents = zip(*members)
    arrays, masks = (gather(each, mapped, axis, shared=lambda values: values[0]) for each in (arrays, masks))
    in_axes = tuple({name: axis if name in mapped else None for name in each} for each in (arrays, masks))
    function, arguments = jax.vmap(case.call, in_axes), (arrays, masks, stack(cotangents))
    forward = compile_native(function, arrays, masks, calls=["recurrent_forward"])
    both = compile_native(with_gradients(function), *arguments, calls=BOTH_PASSES)
    results, gradients = zip(*(case.expected(*each) for each in members))
    return forward, both, arguments, (stack(results), gather(gradients, mapped, axis, shared=total))


@pytest.mark.parametrize(
    ("case", "mapped", "axis"),
    [
        *((ragged(cell), DATA, 0) for cell in ("lstm_cells", "gru")),
        *((ragged(cell, reverse=True), WEIGHTS, 0) for cell in MAIN_CELLS),
        *((ragged("gru"), (name,), 0) for name in DATA + WEIGHTS),
        (ragged("lstm", "bfloat16"), DATA + WEIGHTS, 0),
        (ragged("gru_reset_before", "mixed", time_major=True), DATA, 0),
        (ragged("lstm", time_major=True), DATA + WEIGHTS, 1),
        (ragged("rnn", batch=()), DATA, 0),
        (ragged("lstm", batch=(2, 3)), ("x", "kernel", "lengths"), -1),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, tuple) else str(value),
)
def test_vmap_is_one_native_call_and_equals_a_loop(backend, case, mapped, axis):
    forward, both, arguments, expected = mapped_problem(case, mapped, axis)
    assert " while(" not in forward.as_text() + both.as_text()
    results, gradients = both(*arguments)
    case.assert_values(forward(*arguments[:2]), expected[0])
    case.assert_values(results, expected[0])
    case.assert_gradients(gradients, expected[1])


@pytest.mark.parametrize("weights_outside", [False, True])
def test_nested_vmap_over_packed_weights_and_data(weights_outside):
    case = Case("lstm", omitted=("bias", "initial_state"))
    members = [case.arrays(seed) for seed in range(MEMBERS)]
    arrays = stack(members)
    kernels = [jax.vmap(functools.partial(jx.pack, gates=4))(arrays[name]) for name in WEIGHTS[:2]]
    over_data, over_weights = (0, None, None), (None, 0, 0)
    if weights_outside:
        function = jax.vmap(jax.vmap(jx.lstm, over_data), over_weights, out_axes=1)
    else:
        function = jax.vmap(jax.vmap(jx.lstm, over_weights), over_data)
    results = compile_native(function, arrays["x"], *kernels, calls=["recurrent_forward"])(arrays["x"], *kernels)
    expected = stack([stack([case.oracle(weights | {"x": x}, {})[0] for weights in members]) for x in arrays["x"]])
    case.assert_values(results, expected)


def test_vmap_of_grad_gives_a_gradient_per_example():
    case = ragged("gru", batch=())
    members = [member(case, DATA, seed) for seed in range(MEMBERS)]
    arrays, masks, cotangents = zip(*members)
    arrays = gather(arrays, DATA, 0, shared=lambda values: values[0])
    function = jax.vmap(with_gradients(case.call), ({name: 0 if name in DATA else None for name in arrays}, 0, 0))
    arguments = arrays, stack(masks), stack(cotangents)
    actual = compile_native(function, *arguments, calls=BOTH_PASSES)(*arguments)
    case.assert_gradients(actual, stack([case.expected(*each) for each in members]))


@pytest.mark.no_kernel
def test_grad_of_vmap_builds_no_weight_gradient_per_example():
    arrays = Case("lstm", batch=(64,), steps=2, hidden=128).arrays()

    def loss(recurrent_kernel):
        return jax.vmap(lambda x: jx.lstm(x, arrays["kernel"], recurrent_kernel)[0])(arrays["x"]).sum()

    program = compile_native(jax.grad(loss), arrays["recurrent_kernel"], calls=BOTH_PASSES)
    assert program.memory_analysis().temp_size_in_bytes < 16 * arrays["recurrent_kernel"].nbytes


@functools.cache
def partial_gradient(case, name):
    def gradient(arrays, masks, cotangents):
        return jax.vjp(lambda value: case.call(arrays | {name: value}, masks), arrays[name])[1](cotangents)[0]

    return compile_native(gradient, *case.arguments(), calls=BOTH_PASSES)


@pytest.mark.parametrize(
    ("cell", "name"), [(cell, name) for cell in MAIN_CELLS[:3] for name in Case(cell).arrays()], ids=str
)
def test_the_gradient_of_one_argument_alone(backend, cell, name):
    case = ragged(cell)
    arguments, (_, expected) = solved(case)
    case.assert_gradients(partial_gradient(case, name)(*arguments), expected[name])


@functools.cache
def gradient_of_one_result(case, index):
    def loss(arrays, masks):
        return jax.tree.leaves(case.call(arrays, masks))[index].sum()

    return compile_native(jax.grad(loss, (0, 1), allow_int=True), case.arrays(), case.masks(), calls=BOTH_PASSES)


@pytest.mark.parametrize(
    ("cell", "index"), [*(("lstm_cells", index) for index in range(4)), ("gru", 0), ("gru", 1), ("rnn", 1)]
)
def test_a_loss_on_one_result_with_integer_arguments(backend, cell, index):
    case = ragged(cell)
    arrays, masks, cotangents = case.arguments()
    leaves, structure = jax.tree.flatten(cotangents)
    cotangents = structure.unflatten(np.full(leaf.shape, float(i == index)) for i, leaf in enumerate(leaves))
    gradients, mask_gradients = gradient_of_one_result(case, index)(arrays, masks)
    case.assert_gradients(gradients, case.expected(arrays, masks, cotangents)[1])
    assert all(gradient.dtype == jax.dtypes.float0 for gradient in mask_gradients.values())


@pytest.mark.parametrize("cell", ["lstm_cells", "gru_reset_before"])
def test_nan_in_the_padding_reaches_no_tangent_and_no_second_derivative(cell):
    case = ragged(cell, reverse=True)
    arrays, masks, cotangents = case.arguments()
    directions = case.arrays(seed=1)

    def oracle_at(distance):
        moved = jax.tree.map(lambda array, direction: array + distance * direction, *wide((arrays, directions)))
        results, pullback = recurrent_oracle.layer(case.kind, moved, **masks, **case.options)
        return results, pullback(wide(cotangents))

    def with_slopes(arrays):
        return jax.jvp(lambda arrays: with_gradients(case.call)(arrays, masks, cotangents), [arrays], [directions])

    expected = jax.tree.map(lambda after, before: (after - before) / 2e-6, oracle_at(1e-6), oracle_at(-1e-6))
    case.assert_gradients(run_native(with_slopes, arrays), (solved(case)[1], expected))


@pytest.mark.parametrize("cell", MAIN_CELLS)
def test_eager_calls_with_nan_in_the_padding(cell):
    case = ragged(cell)
    arguments, expected = solved(case)
    case.assert_values(case.call(*arguments[:2]), expected[0])
    case.assert_gradients(with_gradients(case.call)(*arguments), expected)


def test_a_scan_of_calls_inside_shard_map():
    case = Case("lstm", batch=(8,))
    arguments, expected = solved(case)
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    specs = {name: jax.P("rows") if name in DATA else jax.P() for name in arguments[0]}

    @jax.shard_map(mesh=mesh, in_specs=(specs, {}), out_specs=jax.P("rows"), check_vma=True)
    def in_two_halves(arrays, masks):
        def half(state, x):
            return case.call(arrays | {"x": x, "initial_state": state}, masks)[::-1]

        state, outputs = jax.lax.scan(half, arrays["initial_state"], jnp.stack(jnp.split(arrays["x"], 2, axis=1)))
        return jnp.concatenate(list(outputs), axis=1), state

    case.assert_gradients(run_native(with_gradients(in_two_halves), *arguments), expected)


@pytest.mark.parametrize(
    "case",
    [ragged("lstm_cells", hidden=100, inputs=65, batch=(70,), steps=9), ragged("gru", hidden=520, batch=(3,))],
    ids=str,
)
def test_concurrent_calls_give_the_same_bits(case):
    arguments, program = case.arguments(), training(case)
    alone = wide(program(*arguments))
    with concurrent.futures.ThreadPoolExecutor(2 * jx.cpu_info().threads + 2) as pool:
        for together in pool.map(lambda _: wide(program(*arguments)), range(24)):
            assert_close(together, alone, 0)


@pytest.mark.parametrize(("state", "rows"), [(jax.P("a", "b"), "a"), (jax.P("a"), None), (jax.P(), "a")])
def test_a_state_keeps_its_sharding_as_a_carry(state, rows):
    xs, kernel = jax.device_get((normal(0, 4, 4, 6), normal(1, 6, 6, scale=0.3)))

    def stream(h, chunks):
        return jax.lax.scan(lambda h, x: (jx.rnn(x[:, None], kernel, kernel, initial_state=h)[1], None), h, chunks)[0]

    _, expected = jx.reference.rnn(xs, kernel, kernel, initial_state=xs[0], time_major=True)
    with on_mesh(jax.sharding.AxisType.Explicit):
        actual = run_native(stream, *jax.device_put((xs[0], xs), (state, jax.P(None, rows))))
    assert_close(actual, expected, 2e-5)
