"""Every operation, listed once. Each entry gets every test that takes the `case` fixture.

An entry is a function of a library, `jx` or `jx.reference`, and of float32 operands, the first of which is the data.
Keep it tiny: its whole Hessian is computed.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from support import normal

import jax_xsmm as jx

ROWS = "rows"  # In a shape, the axis of the examples. Tests resize it, shard it and make it symbolic.
OPERATIONS = []
VARIANTS = []  # Further options of a listed operation. They get only the tests in test_derivatives.py.


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    function: Callable
    shapes: tuple
    rows: int
    smoke: bool
    at_any_size: bool  # Whether it has no small calls that are left to XLA.

    def sized(self, rows):
        return [tuple(rows if size is ROWS else size for size in shape) for shape in self.shapes]

    def operands(self, rows=None):
        return [np.asarray(normal(seed, *shape)) for seed, shape in enumerate(self.sized(rows or self.rows))]


def listed(table, *shapes, rows, smoke=False, at_any_size=False):
    return lambda function: table.append(Entry(function, shapes, rows, smoke, at_any_size))


def by_row(pattern, rows):
    """The rows of `pattern`, repeated as far as needed."""
    if isinstance(rows, int):
        return pattern[np.arange(rows) % len(pattern)]
    return jnp.asarray(pattern)[jnp.arange(rows) % len(pattern)]


LENGTHS = np.int32([3, 0, 2])
RESETS = np.array([[0, 1, 0], [1, 0, 0], [0, 0, 1]], bool)
MASK = np.array([[1], [0], [1], [1], [1]], bool)
SPARSE = np.array([[1, 0, -0.5], [0, 0, 0.25]], jnp.bfloat16)
COMPRESSED = jx.compress(SPARSE)


@listed(OPERATIONS, (ROWS, 2, 3), (3, 2), (2,), rows=2, smoke=True)
def dense(ops, x, kernel, bias):
    return ops.dense(x, kernel, bias, activation="gelu")


@listed(OPERATIONS, (ROWS, 3), (3, 2), rows=4)
def packed_dense(ops, x, kernel):
    return ops.dense(x, jx.pack(kernel) if ops is jx else kernel, activation="relu")


@listed(OPERATIONS, (ROWS, 2), (3,), rows=4)
def compressed_dense(ops, x, bias):
    dtype = np.promote_types(x.dtype, np.float32)
    return ops.dense(x, COMPRESSED if ops is jx else SPARSE, bias, activation="tanh", dtype=dtype)


@listed(VARIANTS, (ROWS, 3), (3, 2), (2,), rows=3)
def silu_dense(ops, x, kernel, bias):
    return ops.dense(x, kernel, bias, activation="silu")


@listed(OPERATIONS, (ROWS, 3), (3, 2), (ROWS, 2), rows=2)
def residual_dense(ops, x, kernel, residual):
    return ops.dense(ops.dense(x, kernel, residual=residual), kernel[:2], residual=residual, activation="tanh")


@listed(OPERATIONS, (ROWS, 2, 2), (2, 2, 2), (ROWS, 2, 2), rows=2, at_any_size=True)
def residual_conv(ops, x, kernel, residual):
    return ops.conv(ops.conv(x, kernel, residual=residual), kernel, residual=residual, activation="silu")


@listed(OPERATIONS, (ROWS, 3, 2), (2, 2, 2), (2,), rows=2, at_any_size=True)
def conv(ops, x, kernel, bias):
    return ops.conv(x, kernel, bias, strides=2, activation="tanh")


@listed(VARIANTS, (ROWS, 2, 2, 2), (2, 1, 1, 4), rows=2, at_any_size=True)
def transposed_depthwise_conv(ops, x, kernel):
    return ops.conv(x, kernel, input_dilation=(2, 1), padding=(1, 0), groups=2)


@listed(OPERATIONS, (ROWS, 5, 2), (1, 1, 2), rows=2, at_any_size=True)
def pools(ops, x, scale):
    return ops.avg_pool(ops.max_pool(x * scale, (2,), 1), (3,), 2, padding="SAME", count_include_pad=False)


@listed(VARIANTS, (ROWS, 3, 3, 1), rows=2)
def avg_pool(ops, x):
    return ops.avg_pool(x, (2, 2), (1, 2), padding=((1, 0), (0, 1)))


@listed(OPERATIONS, (ROWS, 2), (2,), (2,), (ROWS, 2), rows=5)
def batch_norm(ops, x, scale, bias, residual):
    return ops.batch_norm(x, scale, bias, residual=residual, activation="relu")


@listed(OPERATIONS, (2, ROWS), (2,), (2,), rows=3)
def frozen_batch_norm(ops, x, mean, deviation):
    return ops.batch_norm(x, statistics=jx.Statistics(mean, 1 + deviation**2), activation="silu", axis=0)[0]


@listed(OPERATIONS, (ROWS, 2), (3, 2), rows=5)
def batch_statistics(ops, x, other):
    return ops.merge_statistics([ops.batch_statistics(x, mask=by_row(MASK, x.shape[0])), ops.batch_statistics(other)])


@listed(VARIANTS, (ROWS, 2), rows=4)
def bare_batch_norm(ops, x):
    return ops.batch_norm(x, activation="silu")[0]


@listed(VARIANTS, (ROWS, 3), (ROWS, 3), rows=5)
def linear_batch_norm(ops, x, residual):
    return ops.batch_norm(x, residual=residual)[0]


@listed(VARIANTS, (ROWS, 2), (2,), (2,), (ROWS, 2), rows=5)
def masked_relu_batch_norm(ops, x, scale, bias, residual):
    return ops.batch_norm(x, scale, bias, residual=residual, activation="relu", mask=MASK)


CHANNELS_FIRST = (ROWS, 2, 2), (2,), (2,), (ROWS, 2, 2)


def channels_first(ops, x, scale, bias, residual, statistics=None):
    options = {"activation": "tanh", "axis": 1, "mask": MASK[..., None], "statistics": statistics}
    return ops.batch_norm(x, scale, bias, residual=residual, **options)


@listed(VARIANTS, *CHANNELS_FIRST, rows=5)
def masked_batch_norm(ops, *operands):
    return channels_first(ops, *operands)


@listed(VARIANTS, *CHANNELS_FIRST, (2,), (2,), rows=5)
def masked_frozen_batch_norm(ops, x, scale, bias, residual, mean, deviation):
    return channels_first(ops, x, scale, bias, residual, jx.Statistics(mean, 1 + deviation**2))


@listed(VARIANTS, *CHANNELS_FIRST, rows=5)
def masked_merged_batch_norm(ops, x, *others):
    parts = [ops.batch_statistics(x[rows], axis=1, mask=MASK[rows, :, None]) for rows in np.s_[:1, 1:]]
    return channels_first(ops, x, *others, ops.merge_statistics(parts))


@listed(OPERATIONS, (ROWS, 4), (4,), (4,), rows=2)
def layer_norm(ops, x, scale, bias):
    return ops.layer_norm(x, scale, bias, activation="gelu")


@listed(VARIANTS, (3, ROWS), (3,), rows=2)
def rms_norm(ops, x, scale):
    return ops.rms_norm(x, scale, axis=0)


@listed(VARIANTS, (ROWS, 2, 4), (4,), (ROWS, 2, 4), rows=2)
def group_norm(ops, x, scale, residual):
    return ops.group_norm(x, scale, groups=2, residual=residual, activation="tanh")


@listed(OPERATIONS, (ROWS, 3, 1), (1, 8), (2, 8), (8,), (ROWS, 2), (ROWS, 2), rows=3, smoke=True)
def lstm(ops, x, kernel, recurrent, bias, c, h):
    lengths = by_row(LENGTHS, x.shape[0])
    return ops.lstm(x, kernel, recurrent, bias, initial_state=(c, h), lengths=lengths, return_cells=True)


@listed(OPERATIONS, (ROWS, 3, 1), (1, 6), (2, 6), (6,), rows=3)
def gru(ops, x, kernel, recurrent, recurrent_bias):
    return ops.gru(x, kernel, recurrent, None, recurrent_bias, resets=by_row(RESETS, x.shape[0]), reverse=True)


@listed(OPERATIONS, (3, ROWS, 1), (1, 2), (2, 2), rows=2)
def rnn(ops, x, kernel, recurrent):
    return ops.rnn(x, kernel, recurrent, time_major=True)


@listed(OPERATIONS, (ROWS, 2, 3), (1, 3), (3,), rows=3)
def projected_gru(ops, x, recurrent, bias):
    return ops.gru(x, None, recurrent, bias)


@listed(VARIANTS, (ROWS, 3, 1), (1, 6), (2, 6), (6,), (ROWS, 2), rows=3)
def ragged_gru_reset_before(ops, x, kernel, recurrent, bias, h):
    return ops.gru(x, kernel, recurrent, bias, initial_state=h, lengths=LENGTHS, resets=RESETS, reset_after=False)


@listed(VARIANTS, (ROWS, 3, 1), (1, 8), (1, 8), (3, 2), (2, 1), (ROWS, 2), (ROWS, 1), rows=3)
def masked_lstm_with_peepholes_and_projection(ops, x, kernel, recurrent, peepholes, projection, *state):
    options = {"peepholes": peepholes, "projection": projection, "mask": ~RESETS, "resets": RESETS[::-1]}
    return ops.lstm(x, kernel, recurrent, initial_state=state, **options)


@listed(VARIANTS, (ROWS, 3, 1), (1, 6), (2, 6), (ROWS, 3), (ROWS, 2), rows=3)
def masked_gru_with_attention(ops, x, kernel, recurrent, attention, h):
    options = {"mask": ~RESETS, "resets": RESETS[::-1], "lengths": LENGTHS, "reverse": True}
    return ops.gru(x, kernel, recurrent, attention=attention, initial_state=h, **options)


@listed(OPERATIONS, (ROWS, 3, 2), (ROWS, 3, 2), (ROWS, 2), rows=2, smoke=True)
def linear_scan(ops, b, a, initial):
    return ops.linear_scan(a, b, initial_state=initial, axis=1)


@listed(VARIANTS, (3, ROWS), (3, ROWS), (1,), (1,), (ROWS,), rows=2)
def complex_linear_scan(ops, b, imaginary, a, angle, initial):
    h = ops.linear_scan(a * jnp.exp(1j * angle), b + 1j * imaginary, initial_state=initial, reverse=True)
    return h.real, h.imag


@listed(OPERATIONS, (ROWS, 3, 2), (ROWS, 3, 2), (2, 2), (ROWS, 3, 2), (ROWS, 3, 2), (ROWS, 2, 2), rows=2)
def selective_scan(ops, x, delta, a, b, c, initial):
    return ops.selective_scan(x, delta / 2, a, b, c, initial_state=initial)


@listed(OPERATIONS, (2, ROWS, 2), (2, 2, 2), (ROWS, 2), (2,), (ROWS, 1), rows=3)
def brgemm(ops, a, b, c, bias, factor):
    return ops.brgemm(a, b, c, alpha=0.5, beta=2.0, bias=bias, post_ops=["sigmoid", ("mul", factor)])


@listed(VARIANTS, (2, ROWS, 2), (2, 2, 2), rows=3)
def tanh_brgemm(ops, a, b):
    return ops.brgemm(a, b, post_ops=["tanh"])


@listed(OPERATIONS, (ROWS, 2, 2, 2), (ROWS, 3, 1, 2), (ROWS, 3, 1, 1), (2, 3), rows=2, smoke=True)
def attention(ops, query, key, value, bias):
    lengths = by_row(LENGTHS, query.shape[0])
    return ops.dot_product_attention(query, key, value, bias, key_value_seq_lengths=lengths, local_window_size=1)


@listed(VARIANTS, (ROWS, 3, 1, 2), (ROWS, 1, 3, 3), rows=2)
def attention_with_dropout(ops, x, bias):
    return ops.dot_product_attention(x, x, x, bias, ~RESETS.T, dropout_mask=~RESETS, dropout_rate=0.2)
