"""Stock `flax.linen` layers, and XLA's own product for integers. In float32 this is also the reference."""

from functools import partial
from typing import Any

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cases import GATES, GROUPS, POOLS, ROW_NORMS, Case
from benchmarks.contenders import hoisted_scan
from benchmarks.inputs import EPSILON, Arrays, join_blocks
from benchmarks.jax_program import Tree, attention, conv_with_channels_first, jit_program, to_device
from benchmarks.program import Program

CELLS = {"lstm": nn.OptimizedLSTMCell, "gru": nn.GRUCell, "rnn": nn.SimpleCell}
# A Flax cell keeps one layer per gate. These are the layers that hold each joined array, in gate order.
GATE_LAYERS = {
    "lstm": {"kernel": "ii if ig io", "recurrent_kernel": "hi hf hg ho", "bias": "hi hf hg ho"},
    # The recurrent biases of r and z are zero here, and their gradients are those of the input biases.
    "gru": {"kernel": "ir iz in", "recurrent_kernel": "hr hz hn", "recurrent_bias": "ir iz hn", "bias": "ir iz in"},
    "rnn": {"kernel": "i", "recurrent_kernel": "h", "bias": "i"},
}


def describe() -> dict[str, str]:
    return {"flax": flax.__version__}


def supports(case: Case) -> bool:
    return True


def prepare(case: Case, inputs: Arrays) -> Program:
    if case.kind == "brgemm":
        a, b = join_blocks(**inputs)
        return jit_program(_integer_product, to_device(case, {"a": a, "b": b}), case.mode)
    if case.variant == "projected":  # Flax has no such cell.
        return hoisted_scan.prepare(case, inputs)
    arrays = to_device(case, inputs)
    if case.kind in GATES:
        return recurrent_program(case, arrays, nn.RNN)
    if case.kind == "attention":
        return jit_program(attention(jax.nn.dot_product_attention, case), arrays, case.mode)
    if case.kind in ROW_NORMS:
        return jit_program(partial(_row_norm, case), arrays, case.mode)
    if case.kind == "conv" and case.channel_axis == 1:
        return jit_program(conv_with_channels_first(case.window), arrays, case.mode)
    if case.kind == "conv" or case.kind in POOLS:
        return jit_program(partial(_pool if case.kind in POOLS else _conv, case), arrays, case.mode)
    return jit_program(_dense if case.kind == "dense" else partial(_batch_norm, case), arrays, case.mode)


def make_cell(case: Case) -> nn.RNNCellBase:
    # `apply` traces the initialisers to check shapes, and the default orthogonal one has no bfloat16 form.
    return CELLS[case.kind](
        case.shape[-1], param_dtype=jnp.dtype(case.dtype), recurrent_kernel_init=nn.initializers.zeros
    )


def split_gates(kind: str, arrays: Tree) -> Tree:
    """A Flax cell's parameters."""
    params: Tree = {}
    for name, layers in GATE_LAYERS[kind].items():
        for layer, part in zip(layers.split(), np.split(np.asarray(arrays[name]), GATES[kind], axis=-1), strict=True):
            params.setdefault(layer, {})[name.removeprefix("recurrent_")] = jax.device_put(part)
    return params


def recurrent_program(case: Case, arrays: Tree, rnn_class: type[nn.RNN]) -> Program:
    rnn = rnn_class(make_cell(case), time_major=True)

    def join_gates(gradients: Tree) -> Tree:
        joined = {"x": gradients["x"]}
        for name, layers in GATE_LAYERS[case.kind].items():
            parts = [gradients["cell"][layer][name.removeprefix("recurrent_")] for layer in layers.split()]
            joined[name] = np.concatenate(parts, axis=-1)
        return joined

    def apply(x: jax.Array, cell: Tree) -> Any:
        return rnn.apply({"params": {"cell": cell}}, x)

    own_arrays = {"x": arrays["x"], "cell": split_gates(case.kind, arrays), "cotangent": arrays["cotangent"]}
    return jit_program(apply, own_arrays, case.mode, join_gates)


def _dense(x: jax.Array, **params: jax.Array) -> jax.Array:
    y: Any = nn.Dense(params["bias"].size).apply({"params": params}, x)
    return nn.relu(y)


def _conv(case: Case, kernel: jax.Array, bias: jax.Array, **images: jax.Array) -> jax.Array:
    window = case.window
    layer = nn.Conv(
        window.outputs,
        kernel.shape[:-2],
        window.stride,
        window.padding,
        window.input_dilation,
        window.dilation,
        window.groups,
    )
    y: Any = layer.apply({"params": {"kernel": kernel, "bias": bias}}, *images.values())
    return nn.relu(y)


def _pool(case: Case, x: jax.Array) -> jax.Array:
    window = case.window
    options = window.size, window.stride, (window.padding,) * 2
    return getattr(nn, case.kind)(x, *((option,) * window.axes for option in options))


def _batch_norm(
    case: Case, x: jax.Array, residual: jax.Array, scale: jax.Array, offset: jax.Array, **given: jax.Array
) -> jax.Array:
    layer = nn.BatchNorm(use_running_average=bool(given), axis=case.channel_axis, epsilon=EPSILON, dtype=x.dtype)
    variables = {"params": {"scale": scale, "bias": offset}, "batch_stats": given}
    y, _ = layer.apply(variables, x, mutable=["batch_stats"])
    return nn.relu(y + residual)


def _row_norm(case: Case, x: jax.Array, scale: jax.Array, offset: jax.Array | None = None) -> jax.Array:
    layers: dict[str, Any] = {
        "layer_norm": nn.LayerNorm,
        "rms_norm": nn.RMSNorm,
        "group_norm": partial(nn.GroupNorm, GROUPS),
    }
    layer, params = layers[case.kind](epsilon=EPSILON, dtype=x.dtype), {"scale": scale, "bias": offset}
    return jnp.moveaxis(layer.apply({"params": params}, jnp.moveaxis(x, case.channel_axis, -1)), -1, case.channel_axis)


def _integer_product(a: jax.Array, b: jax.Array) -> jax.Array:
    return jax.lax.dot_general(a, b, (((1,), (0,)), ((), ())), preferred_element_type=jnp.int32)
