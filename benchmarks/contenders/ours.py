"""jax_xsmm."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

import jax_xsmm as jx
from benchmarks.cases import GATES, GROUPS, POOLS, ROW_NORMS, Case, Window
from benchmarks.inputs import EPSILON, Arrays
from benchmarks.jax_program import attention, conv_with_channels_first, jit_program, to_device
from benchmarks.program import Program


def describe() -> dict[str, str]:
    cpu = jx.cpu_info()
    version = getattr(jx, "__version__", "unknown version")
    return {"backend": cpu.isa, "threads": str(cpu.threads), "jax_xsmm": version, "jax": jax.__version__}


def supports(case: Case) -> bool:
    return True


def prepare(case: Case, inputs: Arrays) -> Program:
    return jit_program(operation(case), to_device(case, inputs), case.mode)


def operation(case: Case) -> Callable[..., jax.Array]:
    """A function of the case's inputs, by name."""
    if case.kind in GATES:
        return lambda **arrays: getattr(jx, case.kind)(**arrays, time_major=True)[0]
    if case.kind == "attention":
        return attention(jx.dot_product_attention, case)
    if case.kind == "dense":
        return partial(jx.dense, activation="relu")
    if case.kind == "conv" and case.channel_axis == 1:
        return jx.accelerate(conv_with_channels_first(case.window))
    if case.kind == "conv":
        return partial(_conv, case.window)
    if case.kind in POOLS:
        window = case.window
        sizes = (window.size,) * window.axes
        return partial(getattr(jx, case.kind), window=sizes, strides=window.stride, padding=window.padding)
    if case.kind in ROW_NORMS:
        options = {"epsilon": EPSILON, "axis": case.channel_axis} | (
            {"groups": GROUPS} if case.kind == "group_norm" else {}
        )
        return lambda x, scale, offset=None: getattr(jx, case.kind)(x, scale, offset, **options)
    if case.kind == "batch_norm":
        return partial(_batch_norm, axis=case.channel_axis)
    return partial(jx.brgemm, out_dtype=jnp.int32)


def _conv(window: Window, kernel: jax.Array, bias: jax.Array, **images: jax.Array) -> jax.Array:
    (x,) = images.values()
    return jx.conv(
        x,
        kernel,
        bias,
        strides=window.stride,
        padding=window.padding,
        groups=window.groups,
        activation="relu",
        dilation=window.dilation,
        input_dilation=window.input_dilation,
    )


def _batch_norm(
    x: jax.Array, residual: jax.Array, scale: jax.Array, offset: jax.Array, axis: int, **given: jax.Array
) -> jax.Array:
    statistics = jx.Statistics(**given) if given else None
    y, _ = jx.batch_norm(
        x, scale, offset, residual=residual, activation="relu", epsilon=EPSILON, axis=axis, statistics=statistics
    )
    return y
