"""What a careful JAX user writes: a `lax.scan` with the input projection hoisted out of the loop."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.nn import sigmoid

from benchmarks.cases import GATES, Case
from benchmarks.inputs import Arrays
from benchmarks.jax_program import jit_program, to_device
from benchmarks.program import Program

State = tuple[jax.Array, ...]  # h comes last.


def describe() -> dict[str, str]:
    return {}


def supports(case: Case) -> bool:
    return case.kind in GATES


def prepare(case: Case, inputs: Arrays) -> Program:
    return jit_program(partial(_scan, case.kind), to_device(case, inputs), case.mode)


def _scan(
    kind: str,
    x: jax.Array,
    kernel: jax.Array,
    recurrent_kernel: jax.Array,
    bias: jax.Array,
    recurrent_bias: jax.Array | None = None,
    projection: jax.Array | None = None,
) -> jax.Array:
    cell = {"lstm": _lstm, "gru": _gru, "rnn": _rnn}[kind]

    def step(state: State, from_input: jax.Array) -> tuple[State, jax.Array]:
        from_state = state[-1] @ recurrent_kernel
        state = cell(state, from_input, from_state if recurrent_bias is None else from_state + recurrent_bias)
        state = state if projection is None else (state[0], state[1] @ projection)
        return state, state[-1]

    zeros = jnp.zeros((x.shape[1], recurrent_kernel.shape[0]), x.dtype)
    initial_state: State = (jnp.zeros((x.shape[1], len(bias) // 4), x.dtype), zeros) if kind == "lstm" else (zeros,)
    return jax.lax.scan(step, initial_state, x @ kernel + bias)[1]


def _lstm(state: State, from_input: jax.Array, from_state: jax.Array) -> State:
    i, f, g, o = jnp.split(from_input + from_state, 4, axis=-1)
    c = sigmoid(f) * state[0] + sigmoid(i) * jnp.tanh(g)
    return c, sigmoid(o) * jnp.tanh(c)


def _gru(state: State, from_input: jax.Array, from_state: jax.Array) -> State:
    input_r, input_z, input_n = jnp.split(from_input, 3, axis=-1)
    state_r, state_z, state_n = jnp.split(from_state, 3, axis=-1)
    r, z = sigmoid(input_r + state_r), sigmoid(input_z + state_z)
    return ((1 - z) * jnp.tanh(input_n + r * state_n) + z * state[0],)


def _rnn(state: State, from_input: jax.Array, from_state: jax.Array) -> State:
    return (jnp.tanh(from_input + from_state),)
