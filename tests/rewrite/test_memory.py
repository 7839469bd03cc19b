"""What is computed for all steps at once must fit: long loops run in chunks, and unread outputs are not written."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rewrite import loop_programs
from rewrite.checks import found
from rewrite.loop_programs import Choices

import jax_xsmm as jx
from jax_xsmm._rewrite.patterns.loop import find as loop


@pytest.mark.parametrize(
    ("steps", "reverse"),
    [(8, True), (11, True), pytest.param(8, False, marks=pytest.mark.slow), (11, False)],
)
def test_a_loop_in_chunks(steps, reverse, monkeypatch):
    monkeypatch.setattr(loop, "steps_that_fit", lambda plan: 4)
    own = Choices("rnn", steps=steps, reverse=reverse, reset="both", extra="delayed", shown=("old h",))
    program = loop_programs.program(own)
    program.counts["rnn"] = 1 + (steps == 11)  # What is left over is one more call.
    program.check()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_generated_loops_in_chunks(seed, monkeypatch):
    monkeypatch.setattr(loop, "_FEWEST_STEPS", 1)
    monkeypatch.setattr(loop, "steps_that_fit", lambda plan: 2 + seed % 2)
    program = loop_programs.program(Choices.drawn(seed))
    program.counts.clear()
    program.check()


def shaped(shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def peak(function, *shapes):
    compiled = jax.jit(function).lower(*map(shaped, shapes)).compile()
    memory = compiled.memory_analysis()
    return memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes


def lstm(kernel, recurrent_kernel, xs):
    def step(state, x):
        i, f, g, o = jnp.split(x @ kernel + state[1] @ recurrent_kernel, 4, -1)
        c = jax.nn.sigmoid(f) * state[0] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (c, h), h

    return jax.lax.scan(step, (jnp.zeros((xs.shape[1], len(recurrent_kernel))),) * 2, xs)


def unknown_cell(kernel, recurrent_kernel, xs):
    def step(h, x):
        return jnp.sin(x @ kernel + h @ recurrent_kernel)[:, : h.shape[1]], None

    return jax.lax.scan(step, jnp.zeros((xs.shape[1], len(recurrent_kernel))), xs)[0].sum()


FUNCTIONS = {
    "last state": lambda *args: lstm(*args)[0][1],
    "all outputs": lambda *args: lstm(*args)[1],
    "gradient": lambda *args: lstm(*args)[0][1].sum(),
    "unknown cell": unknown_cell,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_peak_memory(name):
    shapes, outside = [(2, 1024), (256, 1024), (4001, 64, 2)], jax.grad if name == "gradient" else lambda f: f
    accelerated = outside(jx.accelerate(FUNCTIONS[name]))
    assert ("dense" if name == "unknown cell" else "lstm") in found(accelerated, *map(shaped, shapes))
    ours, theirs = (peak(one, *shapes) for one in (accelerated, outside(FUNCTIONS[name])))
    assert ours <= 1.5 * theirs + (64 << 20)


def test_without_chunks_that_bound_is_broken(monkeypatch):
    monkeypatch.setattr(loop, "steps_that_fit", lambda plan: np.inf)
    shapes = (2, 1024), (256, 1024), (4001, 64, 2)
    assert peak(jx.accelerate(unknown_cell), *shapes) > 1.5 * peak(unknown_cell, *shapes) + (64 << 20)


def test_outputs_that_nobody_reads_are_not_written():
    shapes, outputs = [(2, 256), (64, 256), (100, 16, 2)], 100 * 16 * 64 * 4
    assert found(jx.accelerate(lstm), *map(shaped, shapes)) == ["lstm"]
    assert peak(jx.accelerate(FUNCTIONS["last state"]), *shapes) < outputs
    assert peak(lambda *args: jx.accelerate(lstm)(*args)[0], *shapes) < outputs
    assert peak(jx.accelerate(FUNCTIONS["all outputs"]), *shapes) < 2 * outputs
