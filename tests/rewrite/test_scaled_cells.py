"""Cells with dropout, with float factors on their state, and with masks and resets together reach the fused kernels."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import sigmoid
from rewrite.checks import CELLS, assert_alike, assert_same, derivatives, noise, only
from support import buffers

import jax_xsmm as jx

T, B, H = 5, 3, 19
WEIGHTS, XS, STATE = noise(0, 3, 4, H, H, scale=0.25), noise(1, T, B, H), (noise(2, B, H), noise(3, B, H))
DROPOUT, FACTORS = np.maximum(noise(4, 2, 4, B, H), 0), np.maximum(noise(5, T, B, 1) + 0.5, -0.5).round(1)
VALID, DONE = noise(6, T, B, 1) > -0.4, noise(7, T, B, 1) > 0.2


def same(gate, value):
    return value


def cell(kind, w, state, x, on_x=same, on_h=same):
    c, h = state

    def recurrent(gate, h=h):
        return on_h(gate, h) @ w[1, gate]

    a = [on_x(gate, x) @ w[0, gate] + w[2, gate, 0] for gate in range(4)]
    if kind == "rnn":
        return c, jnp.tanh(a[0] + recurrent(0))
    first, second = (sigmoid(a[gate] + recurrent(gate)) for gate in (0, 1))
    if kind == "lstm":
        c = second * c + first * jnp.tanh(a[2] + recurrent(2))
        return c, sigmoid(a[3] + recurrent(3)) * jnp.tanh(c)
    new = jnp.tanh(a[2] + (first * recurrent(2) if kind == "gru" else recurrent(2, first * h)))
    return c, second * h + (1 - second) * new


def looped(kind, step, reverse=False):
    """`step(run, state, own)` gives the next state and the output, where `run(state, **options)` is the cell."""

    def function(w, xs, state, dropout, factors):
        def body(state, own):
            def run(state, x=own["x"], **options):
                return cell(kind, w, state, x, **options)

            state, y = step(run, (state[0], state[-1]), own | {"dropout": dropout})
            return state[kind != "lstm" :], y

        own = {"x": xs, "factor": factors, "valid": VALID, "done": DONE}
        return lax.scan(body, state[kind != "lstm" :], own, reverse=reverse)

    return function


def shown(state):
    return state, state[1]


def each(function, *states):
    return jax.tree.map(function, *states)


def dropped(which, per_gate):
    return lambda own: lambda gate, value: value * own["dropout"][which, gate * per_gate]


def reset(state, own):
    return each(lambda one: jnp.where(own["done"], 0, one), state)


def kept(new, old, own):
    return each(lambda a, b: jnp.where(own["valid"], a, b), new, old)


def scaled(state, own):
    return each(lambda one: one * (1 - own["factor"]), state)


STEPS = {
    "one mask": lambda run, s, own: shown(run(s, on_x=dropped(0, 0)(own), on_h=dropped(1, 0)(own))),
    "a mask for each gate": lambda run, s, own: shown(run(s, on_x=dropped(0, 1)(own), on_h=dropped(1, 1)(own))),
    "dropout by where": lambda run, s, own: shown(
        run(s, on_h=lambda _, h: jnp.where(own["dropout"][0, 0] > 0, h / 0.8, 0))
    ),
    "a mask for all rows": lambda run, s, own: shown(run(s, on_h=lambda gate, h: own["dropout"][0, gate, :1] * h)),
    "a factor before": lambda run, s, own: shown(run(scaled(s, own))),
    "a factor after": lambda run, s, own: (lambda new: (scaled(new, own), new[1]))(run(s)),
    "a factor on both sides": lambda run, s, own: shown(scaled(run(each(lambda one: one * own["factor"], s)), own)),
    "a factor and a reset": lambda run, s, own: shown(reset(run(scaled(s, own)), own)),
    "a factor and dropout": lambda run, s, own: shown(run(scaled(s, own), on_h=dropped(1, 1)(own))),
    "a factor and a mask": lambda run, s, own: shown(kept(run(scaled(s, own)), s, own)),
    "a mask and dropout": lambda run, s, own: shown(kept(run(s, on_h=dropped(1, 1)(own)), s, own)),
    "resets of steps that are taken": lambda run, s, own: shown(kept(run(reset(s, own)), s, own)),
    "resets of all steps": lambda run, s, own: shown(kept(run(reset(s, own)), reset(s, own), own)),
}
OTHERS = {
    "a new mask at each step": lambda run, s, own: shown(run(s, on_h=lambda _, h: h * jnp.sin(own["x"]))),
    "dropout of the carried state": lambda run, s, own: shown(run(each(lambda one: one * own["dropout"][0, 0], s))),
    "a factor for each unit": lambda run, s, own: shown(run(each(lambda one: one * own["x"], s))),
    "a factor on h alone": lambda run, s, own: shown(run((s[0], s[1] * own["factor"]))),
    "a factor at skipped steps": lambda run, s, own: shown(kept(run(scaled(s, own)), scaled(s, own), own)),
}
ARGUMENTS = WEIGHTS, XS, STATE, DROPOUT, FACTORS


@pytest.mark.sampled(48)
@pytest.mark.parametrize(("name", "kind", "reverse"), [*itertools.product(STEPS, CELLS, [False, True])])
def test_the_kernels_take_it(name, kind, reverse, backend):
    """With the masks and the factors as data, so that the backward kernel runs too."""
    function = looped(kind, STEPS[name], reverse)
    assert only(assert_same(lambda *args: function(*args, DROPOUT, FACTORS), *ARGUMENTS[:3]), *CELLS) == [kind]


@pytest.mark.smoke
@pytest.mark.sampled(12)
@pytest.mark.parametrize(("name", "kind"), [*itertools.product(list(STEPS)[:11], CELLS)])
def test_masks_and_factors_have_their_own_gradients(name, kind):
    assert only(assert_same(looped(kind, STEPS[name], reverse=len(name) % 2 == 0), *ARGUMENTS), *CELLS) == [kind]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", OTHERS)
def test_near_misses(name):
    assert not only(assert_same(looped("lstm", OTHERS[name]), *ARGUMENTS), *CELLS)


def test_the_backward_kernel_gets_both():
    function = jx.accelerate(looped("lstm", STEPS["a factor and dropout"]))
    text = jax.jit(jax.grad(lambda *args: function(*args)[1].sum())).lower(*ARGUMENTS).compile().as_text()
    (call,) = (line for line in text.splitlines() if '"jax_xsmm_recurrent_backward"' in line)
    assert {"factors", "dropout"} <= buffers(call)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("kind", CELLS)
def test_rows_and_units_that_threads_share(kind, backend):
    """Wide enough for either division, and in bfloat16 with an odd width too."""
    rows, hidden = (2, 301) if kind in ("lstm", "gru_reset_before") else (40, 75)
    w, xs, state = noise(0, 3, 4, hidden, hidden, scale=hidden**-0.5), noise(1, T, rows, hidden), noise(2, rows, hidden)
    dropout, factors = np.maximum(noise(3, 4, rows, hidden), 0), noise(4, T, rows, 1)

    def function(w, xs, state):
        def step(state, own):
            new = cell(kind, w, (state[0] * own[1], state[-1] * own[1]), own[0], on_h=lambda gate, h: h * dropout[gate])
            return new[kind != "lstm" :], new[1]

        return lax.scan(step, (state,) * (1 + (kind == "lstm")), (xs, factors))

    assert kind in assert_same(function, w, xs, state)
    assert_alike(
        derivatives(jx.accelerate(function, dtype=jnp.bfloat16), w, xs, state),
        derivatives(function, w, xs, state),
        4e-2,
    )


def test_an_ensemble():
    function = jax.vmap(looped("gru", STEPS["a factor and dropout"]), (0, None, None, 0, None))
    arguments = np.stack([WEIGHTS, -WEIGHTS]), XS, STATE, np.stack([DROPOUT, DROPOUT[::-1]]), FACTORS
    assert only(assert_same(function, *arguments), *CELLS) == ["gru"]


@pytest.mark.sampled(2)
@pytest.mark.smoke
@pytest.mark.parametrize(
    ("between", "shows", "count"),
    [
        (same, False, 2),
        (lambda _, h: jax.nn.relu(h) * 2, False, 2),
        (same, True, 1),
        (lambda _, h: h - h.mean(0), False, 1),
    ],
    ids=["plain", "an activation", "the lower cell is shown", "rows that mix"],
)
def test_a_masked_stack(between, shows, count):
    def function(w, xs, state):
        def step(states, own):
            lower = cell("lstm", w, states[0], own["x"])
            upper = cell("lstm", -w, states[1], between(0, lower[1]))
            states = kept((lower, upper), states, own)
            return states, (states[1][1], lower[1] if shows else None)

        return lax.scan(step, (state, state), {"x": xs, "valid": VALID})

    assert len(only(assert_same(function, WEIGHTS, XS, STATE), *CELLS)) == count


@pytest.mark.parametrize(
    "read", [lambda h: h[:, None][:, 0], lambda h: h[None][0] * WEIGHTS[0, 0, 0]], ids=["axis", "row"]
)
def test_a_masked_state_that_is_rearranged_before_it_is_selected(read):
    def step(run, state, own):
        new = run(state)
        return kept(new, state, own), jnp.where(own["valid"], read(new[1]), 0)

    assert "lstm" in assert_same(looped("lstm", step), *ARGUMENTS)


def test_a_peephole_under_a_fixed_mask():
    def function(w, xs, state):
        def step(state, x):
            c, h = state
            i, f, g, o = (x @ w[0, gate] + h @ w[1, gate] for gate in range(4))
            c = sigmoid(f + jnp.where(w[2, 1, 0] > 0, c * w[2, 0, 0], 0)) * c + sigmoid(i) * jnp.tanh(g)
            return shown((c, sigmoid(o) * jnp.tanh(c)))

        return lax.scan(step, state, xs)

    assert "lstm_peepholes" in assert_same(function, WEIGHTS, XS, STATE)
