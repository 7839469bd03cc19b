"""`enable` and `disable`: what they replace, what they cost in compilations and memory, and how errors look."""

import gc
import sys
import traceback
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rewrite.checks import KERNEL, XS, X, compilations, layer
from support import assert_close, targets
from switch.odd_programs import LEFT_WITH_A_WARNING, descend, loss

import jax_xsmm as jx
from jax_xsmm._rewrite.entry.switch import internals, programs

pytestmark = pytest.mark.smoke

CELL = ["recurrent_forward", "recurrent_backward"]


def calls(jitted, *args):
    return targets(jitted.lower(*args).compile())


def test_disable_restores_every_name(monkeypatch):
    before = [dict(vars(module)) for module in (jax, jax.lax)]
    monkeypatch.setitem(sys.modules, "early", early := types.ModuleType("early"))
    monkeypatch.setitem(sys.modules, "late", late := types.ModuleType("late"))
    early.renamed = jax.grad
    jx.enable(), jx.enable()
    late.scan = jax.lax.scan
    assert early.renamed is jax.grad is not before[0]["grad"]
    jx.disable(), jx.disable()
    assert early.renamed is before[0]["grad"] and late.scan is before[1]["scan"]
    assert all(vars(module)[name] is old[name] for module, old in zip((jax, jax.lax), before) for name in old)


def test_a_jitted_function_follows_the_switch():
    early = jax.jit(descend)
    jx.enable()
    step, kept_jit = jax.jit(descend), jax.jit
    assert calls(step, KERNEL) == CELL and not calls(early, KERNEL)
    jx.disable()
    assert not calls(step, KERNEL) and type(kept_jit(descend)) is type(early)
    np.testing.assert_array_equal(step(KERNEL), early(KERNEL))
    jx.enable()
    assert calls(step, KERNEL) == CELL


def test_results_are_those_of_accelerate_in_each_type(backend):
    jx.enable()
    step = jax.jit(lambda kernel: jax.grad(loss)(kernel))
    results = {}
    for dtype in None, jnp.bfloat16, "float32":
        jx.enable(dtype=dtype)
        results[dtype] = step(KERNEL)
        jx.disable()
        np.testing.assert_array_equal(results[dtype], jax.jit(jax.grad(jx.accelerate(loss, dtype=dtype)))(KERNEL))
    assert np.abs(results[None] - results[jnp.bfloat16]).max() > 1e-4


def test_a_bad_type_changes_nothing():
    before = jax.jit
    with pytest.raises(TypeError, match="dtype must be bfloat16"):
        jx.enable(dtype=jnp.float16)
    assert jax.jit is before


@pytest.mark.parametrize(
    "call",
    [
        lambda: jax.jit(descend)(KERNEL),
        lambda: jax.lax.scan(_carried, KERNEL, length=2),
        lambda: jax.grad(lambda h: jax.lax.scan(_cell, h, XS)[0].sum())(X),
        lambda: jax.grad(lambda x: jax.lax.conv_general_dilated(x, XS[:4], (1,), "SAME").sum())(XS),
    ],
    ids=["a new jit", "a loop", "a loop under grad", "a convolution under grad"],
)
def test_a_repeated_call_compiles_nothing(call, kernels):
    jx.enable()
    call()
    with compilations() as events:
        jax.block_until_ready(call())
    assert not events


def _carried(kernel, _):
    return descend(kernel), None


def _cell(h, x):
    return jnp.tanh(h @ KERNEL + x), None


def test_a_function_dies_with_its_jit():
    jx.enable()

    def step(kernel):
        return descend(kernel)

    jax.jit(step)(KERNEL)
    reference = weakref.ref(step)
    del step
    gc.collect()
    assert reference() is None


def test_clear_cache_traces_again():
    jx.enable()
    traces = []
    step = jax.jit(lambda kernel: (traces.append(1), descend(kernel))[1])
    step(KERNEL), step(KERNEL), step.clear_cache(), step(KERNEL)
    assert len(traces) == 2


def _error_of(step):
    with pytest.raises(Exception) as caught:
        step(KERNEL)
    frames = traceback.extract_tb(caught.value.__traceback__)
    return caught.type, str(caught.value), [(one.filename, one.lineno) for one in frames], caught.value.__context__


@pytest.mark.parametrize("fault", [lambda x: x if x.sum() > 0 else -x, lambda x: 1 / 0, lambda x: x @ XS[0, :3]])
def test_a_programs_own_error_is_stock_jaxs(fault, warned):
    def step(kernel):
        return jax.grad(lambda kernel: fault(layer(kernel, X)).sum())(kernel), fault(kernel)

    expected = _error_of(jax.jit(step))
    jx.enable()
    assert _error_of(jax.jit(step)) == expected and not warned()


def test_a_fault_of_the_rewriter_refuses_nothing_and_repeats_no_effect(monkeypatch, warned):
    rewritten_outputs, seen = programs.rewritten_outputs, []

    def failing(*args, **options):
        rewritten_outputs(*args, **options)
        raise KeyError("planted")

    monkeypatch.setattr(programs, "rewritten_outputs", failing)
    jx.enable()
    result = jax.jit(lambda x: (jax.debug.callback(lambda: seen.append(1)), layer(KERNEL, x))[1])(X)
    jax.effects_barrier()
    assert_close(result, np.tanh(X @ KERNEL + KERNEL[0]), 1e-5)
    assert seen == [1] and "KeyError: 'planted'" in warned()[0]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("find_top_trace", lambda _: object()),
        ("find_top_trace", lambda _: type("BatchTrace", (), {})()),
        ("has_escaped", lambda _: False),
        ("trace_rule", lambda _: None),
        ("_EXPORT_FILE", "moved.py"),
    ],
)
def test_it_refuses_a_jax_that_works_otherwise(name, value, monkeypatch):
    before = jax.jit
    monkeypatch.setattr(internals, name, value)
    with pytest.raises(RuntimeError, match=f"jax {jax.__version__}.*accelerate"):
        jx.enable()
    assert jax.jit is before


def test_explain_shows_what_would_run():
    early = jax.jit(descend)
    jx.enable()
    for step in descend, jax.jit(descend):
        assert [entry.name for entry in jx.explain(step, KERNEL)] == ["rnn", "rnn backward"]
    assert not any(entry.native for entry in jx.explain(early, KERNEL))


def test_a_gradient_that_was_made_earlier_is_explained():
    gradient = jax.grad(loss)
    jx.enable()
    assert "backward pass" in [entry.name for entry in jx.explain(gradient, KERNEL)]


def test_programs_of_one_name_each_get_their_warning(warned):
    jx.enable()
    LEFT_WITH_A_WARNING["a_logged_metric"](), LEFT_WITH_A_WARNING["arguments_that_are_changed_in_place"]()
    assert [message.split()[2] for message in warned()] == ["step"] * 2


def test_it_can_be_enabled_while_leaks_are_checked(kernels):
    with jax.checking_leaks():
        jx.enable()
        jax.block_until_ready(jax.jit(lambda kernel: descend(kernel))(KERNEL))
