"""The recurrent layers in float64 NumPy, one row and one step at a time.

Like `jax.vjp`, each function returns its result and a pullback. A row's state is `[h]`, or `[c, h]` in an LSTM.
"""

import functools

import jax.numpy as jnp
import numpy as np


def sigmoid(z):
    return (1 + np.tanh(z / 2)) / 2


def _gelu(z):
    cubic = 0.044715 * z**2
    gate = sigmoid(np.sqrt(8 / np.pi) * z * (1 + cubic))
    return z * gate, gate + z * gate * (1 - gate) * np.sqrt(8 / np.pi) * (1 + 3 * cubic)


VALUE_AND_SLOPE = {
    None: lambda z: (z, 1),
    "relu": lambda z: (np.maximum(z, 0), z > 0),
    "sigmoid": lambda z: (sigmoid(z), sigmoid(z) * sigmoid(-z)),
    "tanh": lambda z: (np.tanh(z), 1 - np.tanh(z) ** 2),
    "gelu": _gelu,
    "silu": lambda z: (z * sigmoid(z), sigmoid(z) * (1 + z * sigmoid(-z))),
}


class Affine:
    """`vector @ kernel + bias` on rounded operands. It remembers its pullbacks, for the gradients of its weights."""

    def __init__(self, kernel, bias, compute):
        self.rounded = lambda array: array.astype(compute).astype(np.float64)
        self.kernel, self.bias = self.rounded(kernel), 0 if bias is None else bias
        self.vectors, self.cotangents = [np.zeros(kernel.shape[0])], [np.zeros(kernel.shape[1])]

    def __call__(self, vector):
        vector = self.rounded(vector)

        def pullback(*parts):
            self.vectors.append(vector)
            self.cotangents.append(np.concatenate(parts))
            return self.kernel @ self.cotangents[-1]

        return vector @ self.kernel + self.bias, pullback

    def gradients(self):
        return np.transpose(self.vectors) @ np.array(self.cotangents), np.sum(self.cotangents, axis=0)


def lstm_step(a, state, recurrent, forget_bias=0.0):
    b, pull_b = recurrent(state[1])
    i, f, g, o = np.split(a + b, 4)
    i, f, g, o = sigmoid(i), sigmoid(f + forget_bias), np.tanh(g), sigmoid(o)
    c = f * state[0] + i * g

    def pullback(dc, dh):
        dc = dc + dh * o * (1 - np.tanh(c) ** 2)
        da = dc * g * i * (1 - i), dc * state[0] * f * (1 - f), dc * i * (1 - g**2), dh * np.tanh(c) * o * (1 - o)
        return da, [dc * f, pull_b(*da)]

    return [c, o * np.tanh(c)], pullback


def gru_step(a, state, recurrent, reset_after=True):
    (h,) = state
    b, pull_b = recurrent(h)
    (a_r, a_z, a_n), (b_r, b_z, b_n) = np.split(a, 3), np.split(b, 3)
    r, z = sigmoid(a_r + b_r), sigmoid(a_z + b_z)
    if reset_after:
        n = np.tanh(a_n + r * b_n)
    else:
        gated, pull_gated = recurrent(r * h)
        n = np.tanh(a_n + np.split(gated, 3)[2])

    def pullback(dh):
        dn, dz, zeros = dh * (1 - z) * (1 - n**2), dh * (h - n) * z * (1 - z), np.zeros_like(h)
        if reset_after:
            dr = dn * b_n * r * (1 - r)
            return (dr, dz, dn), [dh * z + pull_b(dr, dz, dn * r)]
        d_gated = pull_gated(zeros, zeros, dn)
        dr = d_gated * h * r * (1 - r)
        return (dr, dz, dn), [dh * z + d_gated * r + pull_b(dr, dz, zeros)]

    return [(1 - z) * n + z * h], pullback


def rnn_step(a, state, recurrent, activation="tanh"):
    b, pull_b = recurrent(state[0])
    h, slope = VALUE_AND_SLOPE[activation](a + b)

    def pullback(dh):
        da = np.where(slope == 0, 0, dh * slope)
        return [da], [pull_b(da)]

    return [h], pullback


STEPS = {"lstm": lstm_step, "gru": gru_step, "rnn": rnn_step}


def _row(step, project, x, state, length, resets, reverse):
    """One sequence `[T, C]`: its state at every step, and after the last."""
    states, tape = np.zeros((len(state), len(x), state.shape[-1])), []
    valid = range(min(max(int(length), 0), len(x)))
    for t in reversed(valid) if reverse else valid:
        if resets[t] and not reverse:
            state = np.zeros_like(state)
        a, pull_a = project(x[t])
        state, pull_step = step(a, state)
        states[:, t] = state
        tape.append((t, pull_a, pull_step))
        if resets[t] and reverse:
            state = np.zeros_like(state)

    def pullback(d_states, d_state):
        dx = np.zeros_like(x)
        for t, pull_a, pull_step in reversed(tape):
            if resets[t] and reverse:
                d_state = np.zeros_like(d_state)
            da, d_state = pull_step(*(d_state + d_states[:, t]))
            dx[t] = pull_a(*da)
            if resets[t] and not reverse:
                d_state = np.zeros_like(d_state)
        return dx, d_state

    return states, state, pullback


def layer(
    kind,
    arrays,
    *,
    lengths=None,
    resets=None,
    reverse=False,
    time_major=False,
    return_cells=False,
    compute=jnp.float64,
    **cell_options,
):
    """What `jx.lstm`, `jx.gru` or `jx.rnn` returns for float64 `arrays`, and a pullback to them, to be called once."""
    is_lstm, time_axis = kind == "lstm", 0 if time_major else -2
    x = np.moveaxis(arrays["x"], time_axis, -2)
    batch, steps, hidden = x.shape[:-2], x.shape[-2], len(arrays["recurrent_kernel"])
    lengths = np.full(batch, steps) if lengths is None else np.asarray(lengths)
    resets = np.zeros(x.shape[:-1], bool) if resets is None else np.moveaxis(resets, 0 if time_major else -1, -1)
    project = Affine(arrays["kernel"], arrays.get("bias"), compute)
    recurrent = Affine(arrays["recurrent_kernel"], arrays.get("recurrent_bias"), compute)
    step = functools.partial(STEPS[kind], recurrent=recurrent, **cell_options)

    def stacked(state):
        return np.stack(state if is_lstm else [state], axis=-2)

    def unstacked(state):
        return (state[..., 0, :], state[..., 1, :]) if is_lstm else state[..., 0, :]

    final = np.zeros((*batch, 1 + is_lstm, hidden))
    initial = stacked(arrays["initial_state"]) if "initial_state" in arrays else final.copy()
    states, pull_row = np.zeros((*batch, 1 + is_lstm, steps, hidden)), {}
    for row in np.ndindex(batch):
        states[row], final[row], pull_row[row] = _row(
            step, project, x[row], initial[row], lengths[row], resets[row], reverse
        )
    outputs = [np.moveaxis(each, -2, time_axis) for each in np.moveaxis(states, -3, 0)]

    def pullback(cotangents):
        d_outputs, d_final = cotangents
        d_states, d_state, dx = np.zeros_like(states), stacked(d_final), np.zeros_like(x)
        for index, each in zip((-2, -1), d_outputs) if return_cells else [(-1, d_outputs)]:
            d_states[..., index, :, :] = np.moveaxis(each, time_axis, -2)
        for row in np.ndindex(batch):
            dx[row], d_state[row] = pull_row[row](d_states[row], d_state[row])
        gradients = {"x": np.moveaxis(dx, -2, time_axis), "initial_state": unstacked(d_state)}
        gradients["kernel"], gradients["bias"] = project.gradients()
        gradients["recurrent_kernel"], gradients["recurrent_bias"] = recurrent.gradients()
        return {name: gradients[name] for name in arrays}

    return (tuple(outputs) if return_cells else outputs[-1], unstacked(final)), pullback
