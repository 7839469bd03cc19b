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


def lstm_step(a, state, recurrent, forget_bias=0.0, peepholes=None, dpeepholes=None, projection=None):
    (old_c, old_h), (peep_i, peep_f, peep_o) = state, (0, 0, 0) if peepholes is None else peepholes
    b, pull_b = recurrent(old_h)
    i, f, g, o = np.split(a + b, 4)
    i, f, g = sigmoid(i + peep_i * old_c), sigmoid(f + peep_f * old_c + forget_bias), np.tanh(g)
    c = f * old_c + i * g
    o = sigmoid(o + peep_o * c)
    h, pull_h = (projection or (lambda h: (h, lambda dh: dh)))(o * np.tanh(c))

    def pullback(dc, dh):
        dh = pull_h(dh)
        do = dh * np.tanh(c) * o * (1 - o)
        dc = dc + dh * o * (1 - np.tanh(c) ** 2) + do * peep_o
        di, df, _, _ = da = dc * g * i * (1 - i), dc * old_c * f * (1 - f), dc * i * (1 - g**2), do
        if peepholes is not None:
            dpeepholes[...] += [di * old_c, df * old_c, do * c]
        return da, [dc * f + di * peep_i + df * peep_f, pull_b(*da)]

    return [c, h], pullback


def gru_step(a, state, recurrent, reset_after=True, attention=0.0, dattention=None):
    (h,) = state
    b, pull_b = recurrent(h)
    (a_r, a_z, a_n), (b_r, b_z, b_n) = np.split(a, 3), np.split(b, 3)
    r, gate = sigmoid(a_r + b_r), sigmoid(a_z + b_z)
    z = (1 - attention) * gate
    if reset_after:
        n = np.tanh(a_n + r * b_n)
    else:
        gated, pull_gated = recurrent(r * h)
        n = np.tanh(a_n + np.split(gated, 3)[2])

    def pullback(dh):
        dn, dz, zeros = dh * (1 - z) * (1 - n**2), dh * (h - n) * z * (1 - gate), np.zeros_like(h)
        if dattention is not None:
            dattention[...] = -(dh * (h - n) * gate).sum()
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


def _zeros(arrays):
    return [np.zeros_like(array) for array in arrays]


def _row(step, project, x, state, length, resets, mask, reverse):
    """One sequence `[T, C]`: its state at every step, and after the last."""
    states, tape = [np.zeros((len(x), len(part))) for part in state], {}
    valid = range(min(max(int(length), 0), len(x)))
    order = valid[::-1] if reverse else valid
    for t in order:
        if resets[t] and not reverse:
            state = _zeros(state)
        if mask[t]:
            a, pull_a = project(x[t])
            state, pull_step = step(t, a, state)
            for sequence, part in zip(states, state):
                sequence[t] = part
            tape[t] = pull_a, pull_step
        if resets[t] and reverse:
            state = _zeros(state)

    def pullback(d_states, d_state):
        dx = np.zeros_like(x)
        for t in order[::-1]:
            if resets[t] and reverse:
                d_state = _zeros(d_state)
            if mask[t]:
                pull_a, pull_step = tape[t]
                da, d_state = pull_step(*(part + sequence[t] for part, sequence in zip(d_state, d_states)))
                dx[t] = pull_a(*da)
            if resets[t] and not reverse:
                d_state = _zeros(d_state)
        return dx, d_state

    return states, state, pullback


def layer(
    kind,
    arrays,
    *,
    lengths=None,
    resets=None,
    mask=None,
    reverse=False,
    time_major=False,
    return_cells=False,
    compute=jnp.float64,
    **cell_options,
):
    """What `jx.lstm`, `jx.gru` or `jx.rnn` returns for float64 `arrays`, and a pullback to them, to be called once."""
    is_lstm, time_axis = kind == "lstm", 0 if time_major else -2
    x = np.moveaxis(arrays["x"], time_axis, -2)
    batch, steps, (size, width) = x.shape[:-2], x.shape[-2], arrays["recurrent_kernel"].shape

    def by_row(array, default):
        return np.full(x.shape[:-1], default) if array is None else np.moveaxis(array, 0 if time_major else -1, -1)

    lengths = np.full(batch, steps) if lengths is None else np.asarray(lengths)
    resets, mask = by_row(resets, False), by_row(mask, True)
    project = Affine(arrays["kernel"], arrays.get("bias"), compute)
    recurrent = Affine(arrays["recurrent_kernel"], arrays.get("recurrent_bias"), compute)
    gradients = {name: np.zeros_like(arrays[name]) for name in ("peepholes", "attention") if name in arrays}
    if "peepholes" in arrays:
        cell_options |= {"peepholes": arrays["peepholes"], "dpeepholes": gradients["peepholes"]}
    if "projection" in arrays:
        cell_options["projection"] = Affine(arrays["projection"], None, compute)

    def step(row, t, a, state):
        both = [("attention", arrays), ("dattention", gradients)] if "attention" in arrays else []
        own = {name: by_row(source["attention"], 0)[*row, t, ...] for name, source in both}
        return STEPS[kind](a, state, recurrent, **cell_options, **own)

    def listed(state):
        return list(state) if is_lstm else [state]

    def unlisted(state):
        return tuple(state) if is_lstm else state[0]

    def write(wholes, row, parts):
        for whole, part in zip(wholes, parts):
            whole[row] = part

    final = [np.zeros((*batch, own)) for own in [width // 4, size][-1 - is_lstm :]]
    initial = listed(arrays["initial_state"]) if "initial_state" in arrays else _zeros(final)
    states, pull_row = [np.zeros((*batch, steps, part.shape[-1])) for part in final], {}
    for row in np.ndindex(batch):
        start, own_step = [part[row] for part in initial], functools.partial(step, row)
        *results, pull_row[row] = _row(own_step, project, x[row], start, lengths[row], resets[row], mask[row], reverse)
        write(states + final, row, [*results[0], *results[1]])
    outputs = [np.moveaxis(each, -2, time_axis) for each in states]

    def pullback(cotangents):
        d_outputs, d_final = cotangents
        given = [np.moveaxis(each, time_axis, -2) for each in (d_outputs if return_cells else [d_outputs])]
        d_states, d_initial, dx = _zeros(states)[: -len(given)] + given, _zeros(final), np.zeros_like(x)
        for row in np.ndindex(batch):
            dx[row], parts = pull_row[row]([each[row] for each in d_states], [each[row] for each in listed(d_final)])
            write(d_initial, row, parts)
        gradients.update(x=np.moveaxis(dx, -2, time_axis), initial_state=unlisted(d_initial))
        gradients["kernel"], gradients["bias"] = project.gradients()
        gradients["recurrent_kernel"], gradients["recurrent_bias"] = recurrent.gradients()
        if "projection" in arrays:
            gradients["projection"], _ = cell_options["projection"].gradients()
        return {name: gradients[name] for name in arrays}

    return (tuple(outputs) if return_cells else outputs[-1], unlisted(final)), pullback
