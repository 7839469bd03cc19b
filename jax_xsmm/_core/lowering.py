"""What a pass runs as: native calls on a CPU, and the operation's rules if it is small or anywhere else."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_xsmm._core.native_call import Context
from jax_xsmm._core.passes import PRIMITIVES, Backward, Forward, Pass, backward_p, forward_p


# Jitted, so that layers of one shape are traced and lowered once.
@partial(jax.jit, static_argnames=("step", "context"))
def _run(*inputs: jax.Array, step: Any, context: Context | None) -> list[jax.Array]:
    return step.by_rules(*inputs) if context is None else step.natively(*inputs, context=context)


def _lower(ctx: Any, inputs: Any, step: Pass, context: Context | None) -> Any:
    with jax.disable_jit(False):
        return mlir.lower_fun(partial(_run, step=step, context=context))(ctx, *inputs)


def _is_transposed(value: Any) -> bool:
    """Whether this is another array with its last two axes swapped."""
    if getattr(value.owner, "name", None) != "stablehlo.transpose":
        return False
    *leading, rows, columns = permutation = [0, *(axis + 1 for axis in value.owner.attributes["permutation"])]
    return [*leading, columns, rows] == sorted(permutation)


def _lower_on_cpu(ctx: Any, *inputs: Any, step: Forward | Backward) -> Any:
    if step.is_small(ctx.avals_in):
        return _lower(ctx, inputs, step, None)
    devices = getattr(ctx.module_context.axis_context, "num_devices", 1)  # Absent inside shard_map.
    transposed = frozenset(name for name, value in zip(step.inputs, inputs) if _is_transposed(value))
    return _lower(ctx, inputs, step, Context(devices, transposed))


def _register(primitive: Primitive) -> None:
    compiled = jax.jit(primitive.bind, static_argnames="step")

    def run_eagerly(*inputs: jax.Array, step: Pass) -> Any:
        # jit looks for the source of a NaN by running its function eagerly, which would lead back here.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            outputs = compiled(*inputs, step=step)
        for kind, checks in ("nan", jax.config.jax_debug_nans), ("inf", jax.config.jax_debug_infs):
            if checks and any(getattr(jnp, f"is{kind}")(output).any() for output in outputs):
                raise FloatingPointError(f"invalid value ({kind}) encountered in jax_xsmm's {step.operation.name}")
        return outputs

    primitive.def_impl(run_eagerly)
    mlir.register_lowering(primitive, lambda ctx, *inputs, step: _lower(ctx, inputs, step, None))


for _primitive in PRIMITIVES:
    _register(_primitive)
for _primitive in (forward_p, backward_p):
    # A cached rule would see the arguments of a function of its own, rather than what made them.
    mlir.register_lowering(_primitive, _lower_on_cpu, platform="cpu", cacheable=False)
