"""What a compiled program must not do: repeat a pass, make what nobody reads, or copy an operand."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contracts.cases import loss_of, prepare
from contracts.operations import OPERATIONS
from jax.ad_checkpoint import checkpoint_name
from support import assert_close, buffers, normal, run_native, targets

import jax_xsmm as jx

pytestmark = pytest.mark.no_kernel
policies = jax.checkpoint_policies
FORWARD = {"dense": "dense_forward", "batch_norm": "batch_normalize", "lstm": "recurrent_forward", "brgemm": "brgemm"}


def listed(name):
    (entry,) = (entry for entry in OPERATIONS if entry.function.__name__ == name)
    return prepare(entry)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def compiled(function, *args, **options):
    return jax.jit(function, **options).lower(*args).compile()


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def forward_passes(name, function, *args):
    """As traced: XLA may merge two that are the same."""
    traced = equations(jax.make_jaxpr(function)(*args).jaxpr)
    return sum(one.primitive.name == "jax_xsmm_forward" and one.params["step"].operation.name == name for one in traced)


def pushed(function):
    return lambda *operands: jax.jvp(function, operands, operands)


def gradient(function):
    return lambda *operands: jax.grad(lambda operands: loss_of(function)(*operands))(operands)


@pytest.mark.parametrize("name", ["batch_norm", "lstm"])
@pytest.mark.parametrize("mode", [pushed, lambda function: pushed(gradient(function))], ids=["jvp", "hvp"])
def test_forward_mode_computes_the_value_once(name, mode):
    """The gates' sigmoids and the deviation's root would show in XLA's share of the program."""
    case = listed(name)
    text = jax.jit(mode(case.native)).lower(*case.operands).as_text()
    assert text.count(f"@jax_xsmm_{FORWARD[name]}(") == 1
    assert not re.search(r"stablehlo\.(exponential|logistic)", text)
    assert text.count("stablehlo.rsqrt") <= 1


@pytest.mark.parametrize(
    ("mode", "products"),
    [(pushed, 3), (lambda function: pushed(gradient(function)), 9), (lambda function: gradient(gradient(function)), 9)],
    ids=["jvp", "hvp", "penalty"],
)
def test_derivatives_of_dense_take_no_more_products_than_plain_jax_and_all_are_native(mode, products):
    operands = floats(5, 3), floats(3, 2), floats(2)
    program = compiled(mode(functools.partial(jx.dense, activation="tanh")), *operands)
    results = ",".join(re.findall(r'results = \\?"([\w,]+)', program.as_text())).split(",")
    assert 0 < sum(name in ("y", "dx", "dkernel") for name in results) <= products
    assert " dot(" not in program.as_text()


@pytest.mark.parametrize("name", ["dense", "batch_norm", "lstm"])
@pytest.mark.parametrize("index", [0, 1])
def test_a_gradient_that_is_never_used_is_not_computed(name, index):
    case = listed(name)

    def picked(*operands):
        results, pullback = jax.vjp(case.native, *operands)
        return pullback(jax.tree.map(jnp.cos, results))[index]

    alone = jax.grad(loss_of(case.native), index)
    actual, expected = (buffers(jax.jit(one).lower(*case.operands).as_text()) for one in (picked, alone))
    assert actual == expected


@pytest.mark.parametrize("name", ["dense", "lstm", "brgemm"])
@pytest.mark.parametrize(
    ("policy", "passes"),
    [
        (policies.dots_saveable, 1),
        (policies.dots_with_no_batch_dims_saveable, 1),
        (policies.everything_saveable, 1),
        (policies.nothing_saveable, 2),
        (policies.save_only_these_names("other"), 2),
        (None, 2),
    ],
    ids=["dots", "unbatched dots", "everything", "nothing", "names", "default"],
)
def test_checkpoint_treats_a_layer_as_its_product(name, policy, passes):
    case = listed(name)
    step = jax.value_and_grad(jax.checkpoint(case.loss, policy=policy))
    assert forward_passes(name, step, case.point) == passes
    if policy is policies.dots_saveable:
        program = compiled(step, case.point)
        assert targets(program).count(FORWARD[name]) == 1
        case.assert_close(program(case.point)[1], case.gradient)


def test_checkpoint_repeats_what_is_no_product_or_a_batched_one():
    def passes(name, function, policy, *operands):
        step = jax.value_and_grad(jax.checkpoint(loss_of(function), policy=policy), range(len(operands)))
        return forward_passes(name, step, *operands)

    assert passes("batch_norm", jx.batch_norm, policies.dots_saveable, floats(5, 3)) == 2
    members = jax.vmap(jx.dense), policies.dots_with_no_batch_dims_saveable, floats(2, 5, 3), floats(2, 3, 4)
    assert passes("dense", *members) == 2
    named = lambda x, kernel: checkpoint_name(jx.dense(x, kernel), "y")  # noqa: E731
    assert passes("dense", named, policies.save_only_these_names("y"), floats(5, 3), floats(3, 4)) == 1


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("mode", [lambda function: function, gradient], ids=["value", "gradient"])
def test_a_transposed_kernel_is_not_copied(by_size, mode, rows):
    program = compiled(mode(lambda x, table: jx.dense(x, table.T)), floats(rows, 512), floats(2048, 512))
    assert targets(program)
    assert program.memory_analysis().temp_size_in_bytes < 2048 * 512


@pytest.mark.parametrize("mode", [lambda function: function, gradient], ids=["value", "gradient"])
@pytest.mark.parametrize(
    ("function", "operands"),
    [
        (jax.vmap(jx.dense, (0, None, 0)), (floats(128, 1, 256), floats(256, 256), floats(128, 256))),
        (jax.vmap(jx.dense, (None, None, 0)), (floats(1, 256), floats(256, 256), floats(128, 256))),
        (jax.vmap(jx.brgemm, (0, None)), (floats(128, 2, 1, 128), floats(2, 128, 256))),
    ],
    ids=["x and bias", "bias", "brgemm"],
)
def test_a_shared_kernel_has_one_gradient_and_one_pass(function, operands, mode):
    program = compiled(mode(function), *operands)
    assert program.memory_analysis().temp_size_in_bytes < 128 * 256 * 256 * 4 / 16


@pytest.mark.parametrize("shape", [(256, 96), (16, 4, 4, 96), (1, 256, 96)])
def test_batch_norm_copies_no_operand(shape):
    def both_passes(x, residual, dy):
        y, pullback = jax.vjp(
            lambda x, residual: jx.batch_norm(x, residual=residual, activation="relu")[0], x, residual
        )
        return y, pullback(dy)

    program = compiled(both_passes, *[floats(*shape)] * 3)
    assert program.memory_analysis().temp_size_in_bytes < 256 * 96 * 4 / 4
    sizes = re.findall(r"= f32\[([\d,]+)\]\S* (?:copy|fusion|transpose)\(", program.as_text())
    assert all(np.prod(list(map(int, size.split(",")))) <= 96 for size in sizes)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_axes_of_size_one_cause_no_copy(dtype):
    assert " copy(" not in compiled(jx.layer_norm, jax.ShapeDtypeStruct((256, 96), dtype)).as_text()
    assert " copy(" not in compiled(jx.dense, floats(4096, 1), floats(1, 1)).as_text()


def test_a_final_state_takes_the_buffer_of_the_initial_one(backend):
    x, kernel, recurrent_kernel = normal(0, 70, 2, 3), normal(1, 3, 76), normal(2, 19, 76, scale=0.2)

    def advance(state, ops=jx):
        return ops.lstm(x, kernel, recurrent_kernel, initial_state=state, lengths=np.arange(70) % 3)[1]

    state = normal(3, 70, 19), normal(4, 70, 19)
    expected = jax.jit(functools.partial(advance, ops=jx.reference))(state)
    assert_close(run_native(advance, state), expected, 1e-5)
    assert_close(state, (normal(3, 70, 19), normal(4, 70, 19)), 0)
    program = compiled(advance, state, donate_argnums=0)
    assert program.memory_analysis().temp_size_in_bytes < state[0].nbytes
    assert_close(program(state), expected, 1e-5)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (jx.dense, [(512, 256), (256, 256)]),
        (jax.vmap(jx.dense), [(2048, 32, 32), (2048, 32, 32)]),
        (jx.batch_statistics, [(8192, 256)]),
        (jx.layer_norm, [(4096, 256)]),
        (jx.rnn, [(64, 32, 128), (128, 128), (128, 128)]),
        (jx.brgemm, [(4, 256, 128), (4, 128, 256)]),
    ],
    ids=["dense", "mapped", "batch_statistics", "layer_norm", "rnn", "brgemm"],
)
def test_xla_counts_enough_work_in_a_large_call_to_dispatch_it_asynchronously(function, shapes):
    """It runs a program of under 1,000 operations on the caller's thread."""
    large = compiled(function, *(floats(*shape) for shape in shapes))
    assert large.cost_analysis()["flops"] >= 1000
    assert "ballast" in buffers(large.as_text())
    assert "ballast" not in buffers(jax.jit(function).lower(*(floats(*[2] * len(shape)) for shape in shapes)).as_text())


@pytest.mark.parametrize(
    ("function", "shapes", "dtype"),
    [
        (jx.dense, [(256, 256), (256, 256)], "float32"),
        (jx.layer_norm, [(1024, 512)], "float32"),
        (jx.batch_statistics, [(1024, 512)], "float32"),
        (jx.brgemm, [(1, 256, 512), (1, 512, 512)], "int8"),
    ],
    ids=["dense", "layer_norm", "batch_statistics", "bytes"],
)
def test_a_call_about_as_short_as_a_handover_stays_on_the_callers_thread(function, shapes, dtype):
    program = compiled(function, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
    assert targets(program) and "ballast" not in buffers(program.as_text())
