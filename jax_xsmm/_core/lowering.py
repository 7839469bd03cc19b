"""What a pass runs as: native calls on a CPU, and the operation's rules if it is small or anywhere else."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_xsmm._core.native_call import Context
from jax_xsmm._core.passes import PRIMITIVES, Pass, Tangent, tangent_p

NATIVE = "jax_xsmm_native: "  # A name scope, followed by the pass's title, from which `profile` names a native call.
_NO_LINE = type(source_info_util.current().traceback)()  # type: ignore[misc]


# Jitted, so that layers of one shape are traced and lowered once. So it must not keep the first one's source line.
@partial(jax.jit, static_argnames=("step", "context"))
def _run(*inputs: jax.Array, step: Any, context: Context | None) -> list[jax.Array]:
    with source_info_util.user_context(_NO_LINE):
        if context is None:
            return step.by_rules(*inputs)
        with jax.named_scope(NATIVE + step.title):
            return step.natively(*inputs, context=context)


def _lower(ctx: Any, inputs: Any, function: Callable[..., list[jax.Array]]) -> Any:
    with jax.disable_jit(False):
        return mlir.lower_fun(function)(ctx, *inputs)


def _swapped_axis(value: Any) -> int | None:
    """If this is another array with two neighbouring axes swapped, the first of those, counted from the end."""
    if getattr(value.owner, "name", None) != "stablehlo.transpose":
        return None
    permutation = list(value.owner.attributes["permutation"])
    moved = [axis for axis, source in enumerate(permutation) if axis != source]
    return moved[0] - len(permutation) if len(moved) == 2 and moved[1] == moved[0] + 1 else None


def _lower_pass(ctx: Any, *inputs: Any, step: Pass) -> Any:
    """One rule for all platforms: JAX fails to choose among several that it may not cache."""
    platforms, by_rules = set(ctx.platforms or ctx.module_context.platforms), partial(_run, step=step, context=None)
    devices = getattr(ctx.module_context.axis_context, "num_devices", 1)  # Absent inside shard_map.
    if isinstance(step, Tangent) or "cpu" not in platforms or step.reason_to_leave(ctx.avals_in, devices):
        return _lower(ctx, inputs, by_rules)
    swapped = frozenset((name, axis) for name, axis in zip(step.inputs, map(_swapped_axis, inputs)) if axis)
    natively = partial(_run, step=step, context=Context(devices, swapped))
    either = partial(jax.lax.platform_dependent, cpu=natively, default=by_rules)
    return _lower(ctx, inputs, natively if platforms == {"cpu"} else either)


def _register(primitive: Primitive) -> None:
    compiled = jax.jit(primitive.bind, static_argnames="step")

    def run_eagerly(*inputs: jax.Array, step: Pass) -> Any:
        # jit looks for the source of a NaN by running its function eagerly, which would lead back here.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            outputs = compiled(*inputs, step=step)
        for kind, checks in ("nan", jax.debug_nans.value), ("inf", jax.debug_infs.value):
            if checks and any(getattr(jnp, f"is{kind}")(output).any() for output in outputs):
                raise FloatingPointError(f"invalid value ({kind}) encountered in jax_xsmm's {step.operation.name}")
        return outputs

    primitive.def_impl(run_eagerly)
    # A cached rule would see the arguments of a function of its own, rather than what made them.
    mlir.register_lowering(primitive, _lower_pass, cacheable=primitive is tangent_p)


for _primitive in PRIMITIVES:
    _register(_primitive)
