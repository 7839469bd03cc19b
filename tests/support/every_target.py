"""Training steps that call every native target between them."""

import jax
import jax.numpy as jnp
import numpy as np
from support import normal

import jax_xsmm as jx

LENGTHS = np.int32([4, 0, 2, 3, 4, 1])
RESETS = np.arange(24).reshape(6, 4) % 5 == 2
SPARSE = (np.arange(49).reshape(7, 7) % 3 * np.linspace(-0.3, 0.3, 7)).astype(jnp.bfloat16)
BYTES = (np.arange(2 * 7 * 7).reshape(2, 7, 7) * 37).astype(np.int8)
WEIGHTS = {
    "dense": [(5, 7), (7,)],
    "norm": [(7,), (7,)],
    "lstm": [(7, 28), (7, 28), (28,), (6, 7), (6, 7)],
    "gru": [(7, 21), (7, 21), (21,), (21,)],
    "rnn": [(7, 7), (7, 7)],
    "head": [(4, 7, 7), (6, 7), (7,)],
}


def training_step(ops):
    """The loss and gradients with every cell, every layout of a kernel, and the first targets."""
    pack, sparse = (jx.pack, jx.compress(SPARSE)) if ops is jx else (lambda kernel, **_: kernel, SPARSE)

    def loss(weights, x):
        kernel, bias = weights["dense"]
        y = ops.dense(x, pack(kernel), bias, activation="gelu")
        residual, mask = ops.dense(y, sparse, activation="tanh"), np.arange(4)[:, None] < LENGTHS[:, None, None]
        y, statistics = ops.batch_norm(y, *weights["norm"], residual=residual, activation="relu", mask=mask)
        *lstm, c, h = weights["lstm"]
        (cells, y), (c, h) = ops.lstm(
            y, *lstm, initial_state=(c, h), lengths=LENGTHS, forget_bias=1.0, return_cells=True
        )
        y, _ = ops.gru(y + cells, *weights["gru"], resets=RESETS, reverse=True)
        y, _ = ops.gru(y, *(pack(kernel, gates=3) for kernel in weights["gru"][:2]), reset_after=False)
        y, _ = ops.rnn(y.swapaxes(0, 1), *weights["rnn"], activation="sigmoid", time_major=True)
        b, addend, bias = weights["head"]
        y = ops.brgemm(y, b, addend, alpha=0.5, beta=2.0, bias=bias, post_ops=["silu", ("mul", c), ("max", h)])
        return jnp.sin(y).sum() + statistics.var.sum()

    def step(weights, x):
        value, gradients = jax.value_and_grad(loss)(weights, x)
        quantised = ops.brgemm(
            BYTES.view(np.uint8), BYTES, a_zero_point=3, b_zero_point=-2, scale=0.25, post_ops=["relu"]
        )
        return [value, *jax.tree.leaves(gradients), quantised]

    return step


def inputs():
    seeds = iter(range(1, 100))
    weights = {name: [normal(next(seeds), *shape, scale=0.5) for shape in shapes] for name, shapes in WEIGHTS.items()}
    return weights, normal(0, 6, 4, 5)


def window_step(ops):
    """The loss and gradients of a model that uses every target with a window."""

    def loss(x, kernel, bias, depthwise):
        y = ops.conv(x, kernel, bias, strides=(1, 2), dilation=(2, 1), activation="gelu")
        y = ops.conv(y, depthwise, input_dilation=2, padding=1, groups=5)
        y = ops.avg_pool(ops.max_pool(y, (3, 2), 2, padding="SAME"), (2, 2), 1, padding=((1, 0), (0, 0)))
        return jnp.sin(y).sum()

    return jax.value_and_grad(loss, (0, 1, 2, 3))


def waves(*shapes):
    return [np.float32(np.sin(np.arange(np.prod(shape)) ** 2 % 1009).reshape(shape)) for shape in shapes]


def window_inputs():
    return waves((2, 6, 7, 3), (2, 3, 3, 5), (5,), (3, 3, 1, 5))


def row_norm_step(ops):
    """The loss and gradients of a model that uses every buffer of the row norms, and the later recurrent cells."""

    def loss(x, scale, bias, lstm, peepholes, projection, gru, attention):
        y = ops.group_norm(x, scale, bias, groups=2, residual=x, activation="silu")
        y = ops.rms_norm(ops.layer_norm(y, scale, bias), scale)
        y, _ = ops.lstm(y, lstm, lstm, peepholes=peepholes, projection=projection, mask=~RESETS)
        panels = jx.pack(projection) if ops is jx else projection
        y, _ = ops.lstm(y, lstm, lstm, projection=panels, reverse=True)
        y, _ = ops.gru(y, gru, gru, attention=attention, mask=~RESETS[::-1], resets=RESETS)
        return jnp.sin(ops.gru(y, gru, gru, attention=attention, reset_after=False)[0]).sum()

    return jax.value_and_grad(loss, range(8))


def row_norm_inputs():
    return waves((6, 4, 4), (4,), (4,), (4, 20), (3, 5), (5, 4), (4, 12), (6, 4))


def tangent_step(ops):
    """The value and the tangent of a model with every recurrent cell."""

    def model(peepholes, projection, attention, x, lstm, gru, c, h):
        (_, y), _ = ops.lstm(x, lstm, lstm, peepholes=peepholes, projection=projection, return_cells=True)
        y, final = ops.lstm(y, lstm[:, :16], lstm[:, 4:], initial_state=(c, h), lengths=LENGTHS, reverse=True)
        y, _ = ops.gru(y, gru, gru, attention=attention, mask=~RESETS[::-1], resets=RESETS)
        y, _ = ops.gru(y, gru, gru, reset_after=False)
        return ops.rnn(y, gru[:, :4], gru[:, 8:]), final

    return lambda *arrays: jax.jvp(lambda *moving: model(*arrays[:3], *moving), arrays[3:], arrays[3:])


def tangent_inputs():
    return waves((3, 5), (5, 4), (6, 4), (6, 4, 4), (4, 20), (4, 12), (6, 4), (6, 4))


def epilogue_step(ops):
    """The loss and gradients of a convolution and a dense layer with every step of an epilogue."""

    def loss(x, window, kernel, scale, bias, residual, gate):
        def following(product):
            return jax.nn.silu(product * scale + bias + residual) * gate

        y = following(jax.lax.conv_general_dilated(x, window, [1], "SAME", dimension_numbers=("NHC", "HIO", "NHC")))
        return jnp.sin(following(y @ kernel)).sum()

    return jax.value_and_grad(jx.accelerate(loss) if ops is jx else loss, range(7))


def shift_step(ops):
    """The same for a frozen batch norm."""

    def loss(x, window, kernel, scale, mean, *_):
        y = jax.lax.conv_general_dilated(x, window, [1], "SAME", dimension_numbers=("NHC", "HIO", "NHC"))
        return jnp.sin((jnp.tanh((y - mean) * scale) @ kernel - mean) * scale).sum()

    return jax.value_and_grad(jx.accelerate(loss) if ops is jx else loss, range(5))


def shared_input_step(ops):
    """The same for two layers that read one input."""

    def loss(x, window, kernel, scale, bias, residual, gate):
        return jnp.sin(jax.nn.silu(residual @ kernel) * (residual @ kernel.T)).sum()

    return jax.value_and_grad(jx.accelerate(loss) if ops is jx else loss, (2, 5))


def attention_step(ops):
    """The loss and gradients of attention with every buffer, in both layouts, and of the exact GELU."""

    def loss(query, key, value, bias):
        masks = {"mask": ~RESETS, "dropout_mask": ~RESETS[::-1], "dropout_rate": 0.2, "local_window_size": (3, 1)}
        y = ops.dot_product_attention(query.swapaxes(1, 2), key, value.swapaxes(1, 2), bias, **masks)
        # With one key the result is that value, which bfloat16 holds.
        whole = jax.lax.stop_gradient(jnp.round(4 * value[:, :, :1])).swapaxes(1, 2).astype(jnp.bfloat16)
        y += ops.dot_product_attention(y * 0, whole, whole, dtype=jnp.bfloat16)
        return jnp.sin(ops.dense(y, bias[:3], activation="exact_gelu")).sum()

    return jax.value_and_grad(loss, range(4))


def attention_inputs():
    return waves((3, 10, 6, 7), (3, 4, 5, 7), (3, 5, 4, 3), (6, 4))


def epilogue_inputs():
    return waves((2, 6, 3), (3, 3, 5), (5, 5), (5,), (5,), (2, 6, 5), (2, 6, 5))


def random_step(ops):
    """Random bits in both of JAX's layouts."""

    def draw(data):
        key, draws = jax.random.wrap_key_data(data.astype(np.uint32)), []
        for partitionable in False, True:
            with jax.threefry_partitionable(partitionable):
                draws.append(jax.random.uniform(key, (3, 700), np.float32))
        return draws

    return jx.accelerate(draw) if ops is jx else draw


def random_inputs():
    return [np.float32([3, 1_000_003])]


DROPOUT = np.float32(np.arange(15).reshape(3, 5) % 3)


def scans_step(ops):
    """The loss and gradients of both linear recurrences with every buffer, and of a cell with factors and dropout."""

    def loss(x, delta, a, b, c, initial, kernel):
        def step(h, own):
            x, reset, delta, b, c = own
            state = (
                jnp.exp(-(delta[..., None] ** 2) * a**2) * jnp.where(reset[:, None, None], 0, h)
                + x[..., None] * b[:, None]
            )
            return state, (state * c[:, None]).sum(-1)

        def cell(h, own):
            return (jnp.tanh(own[0] + (h * own[1] * DROPOUT) @ kernel),) * 2

        factors = np.cos(np.arange(12, dtype=np.float32)).reshape(4, 3, 1)
        final, y = jax.lax.scan(step, initial, (x, RESETS.T[:, :3], delta, b, c))
        _, y = jax.lax.scan(cell, y[0], (y, factors))
        turned = ops.linear_scan(0.9 * jnp.exp(1j * a[:, 0]), y + 1j * x, initial_state=final[..., 0], reverse=True)
        return jnp.sin(ops.linear_scan(delta / 2, turned.imag, axis=1)).sum()

    return jax.value_and_grad(jx.accelerate(loss) if ops is jx else loss, range(7))


def scans_inputs():
    return waves((4, 3, 5), (4, 3, 5), (5, 2), (4, 3, 2), (4, 3, 2), (3, 5, 2), (5, 5))


def blocks_step(ops):
    """A chain with every buffer, packed and scaled operands, moved channels, and each family of activations."""
    fixed = np.cos(np.arange(6 * 4, dtype=np.float32)).reshape(1, 1, 6, 4)

    def conv(x, kernel, layout="NHWC"):
        groups, kernel = x.shape[layout.index("C")] // kernel.shape[2], kernel.astype(x.dtype)
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, (layout, "HWIO", layout), groups)

    def block(x, widen, depthwise, narrow, column):
        y = jax.nn.relu6((conv(x, widen) - column) * column + column)
        y = jnp.clip(conv(jax.nn.hard_swish(conv(y, depthwise)), narrow) + x, -1, 2)
        return conv(jax.nn.elu(conv(y * x[:, :1, :1], widen), 0.5), fixed)

    def planes(x, depthwise):
        y = jax.nn.leaky_relu(conv(x, depthwise[..., :3], "NCHW"), 0.2)
        return jnp.sin(y).sum() + jax.nn.mish(jax.nn.softplus(y[0, 0] @ x[0, 0].T) @ x[0, 1]).sum()

    block, planes = (jx.accelerate(one) if ops is jx else one for one in (block, planes))
    return lambda *arrays: (block(*arrays), planes(arrays[0], arrays[2]), jax.grad(planes)(arrays[0], arrays[2]))


def blocks_inputs():
    return waves((2, 3, 5, 4), (1, 1, 4, 6), (3, 2, 1, 6), (1, 1, 6, 4), (6,))


# By the names of their exports in data/.
LATER_STEPS = {
    "random_bits_v1": (random_step, random_inputs),
    "windows_v1": (window_step, window_inputs),
    "row_norms_and_cells_v1": (row_norm_step, row_norm_inputs),
    "epilogues_v1": (epilogue_step, epilogue_inputs),
    "shifts_v1": (shift_step, epilogue_inputs),
    "shared_input_v1": (shared_input_step, epilogue_inputs),
    "attention_v1": (attention_step, attention_inputs),
    "blocks_v1": (blocks_step, blocks_inputs),
    "scans_v1": (scans_step, scans_inputs),
    "tangents_v1": (tangent_step, tangent_inputs),
}
