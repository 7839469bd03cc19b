"""What a pass runs as: native calls on a CPU, and the operation's rules anywhere else."""

from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_xsmm._core.passes import PRIMITIVES, Backward, Forward, Pass, backward_p, forward_p


def _lower_by_rules(ctx: Any, *inputs: Any, step: Pass) -> Any:
    return mlir.lower_fun(step.by_rules)(ctx, *inputs)


def _lower_on_cpu(ctx: Any, *inputs: Any, step: Forward | Backward) -> Any:
    devices = getattr(ctx.module_context.axis_context, "num_devices", 1)  # Absent inside shard_map.
    return mlir.lower_fun(partial(step.natively, devices=devices))(ctx, *inputs)


def _register(primitive: Primitive) -> None:
    compiled = jax.jit(primitive.bind, static_argnames="step")

    def run_eagerly(*inputs: jax.Array, step: Pass) -> Any:
        with jax.disable_jit(False):
            return compiled(*inputs, step=step)

    primitive.def_impl(run_eagerly)
    mlir.register_lowering(primitive, _lower_by_rules)


for _primitive in PRIMITIVES:
    _register(_primitive)
for _primitive in (forward_p, backward_p):
    mlir.register_lowering(_primitive, _lower_on_cpu, platform="cpu")
