"""`accelerate`: traces a function, and runs what it computes with the patterns' replacements."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jax_xsmm._core import arguments
from jax_xsmm._core.placement import has_accelerator, platform_of
from jax_xsmm._rewrite.entry.arguments import traced
from jax_xsmm._rewrite.entry.nnx_models import call_with_models
from jax_xsmm._rewrite.patterns import PATTERNS
from jax_xsmm._rewrite.program.graph import Graph, bodies_of, is_jaxs_own, opened, primitive_of
from jax_xsmm._rewrite.program.interpreter import ACCELERATED, Rewriter

Function = TypeVar("Function", bound=Callable[..., Any])

JITTED = type(jax.jit(abs))


def _is_eager() -> bool:
    """Under `jit`, even an operation on a constant is traced."""
    return not isinstance(checkpoint_name(np.int32(0), ACCELERATED), jax.core.Tracer)


def narrow_type(dtype: DTypeLike | None) -> np.dtype | None:
    """The type that float32 products are to be computed in, unless that is their own."""
    narrow = None if dtype is None else arguments.any_type("dtype", dtype)
    if narrow is not None and narrow not in arguments.NATIVE_FLOATS:
        raise TypeError(f"dtype must be bfloat16, float32 or None; got {narrow}")
    return None if narrow == arguments.FLOAT32 else narrow


def rewritten_outputs(rewriter: Rewriter, jaxpr: Any, arrays: Sequence[Any] = ()) -> list[Any]:
    with jax.named_scope(ACCELERATED):
        return rewriter.run(Graph.as_written(jaxpr) if rewriter.eager else Graph.of(jaxpr), arrays)


def as_arrays(outputs: Sequence[Any]) -> list[Any]:
    """Literals and NumPy's arrays come back as JAX's, as from `jit`."""
    return [one if isinstance(one, jax.Array | jax.core.Tracer) else jax.device_put(one) for one in outputs]


def _may_have_effects(jaxpr: Any) -> bool:
    """Those of a derivative's rule do not show until it is traced. The rules of JAX's own activations have none."""

    def has_users_rule(equation: Any) -> bool:
        name = primitive_of(equation).lower()
        return name.startswith("custom") and not ("jvp" in name and any(map(is_jaxs_own, bodies_of(equation))))

    equations = opened(jaxpr)[0].eqns
    inner = (body for equation in equations for body in bodies_of(equation))
    return bool(jaxpr.effects) or any(map(has_users_rule, equations)) or any(map(_may_have_effects, inner))


def _call_rewritten(dtype: np.dtype | None, function: Callable[[Any], Any], argument: Any) -> Any:
    jaxpr, arrays, with_outputs = traced(function, argument)
    eager = _is_eager()

    def outputs(native: bool) -> list[Any]:
        return as_arrays(rewritten_outputs(Rewriter(PATTERNS, dtype, native, eager), jaxpr, arrays))

    # A tracer does not tell where it will lie, so the choice waits for lowering. But `vmap` refuses a branch's effects.
    if has_accelerator() and not eager and not _may_have_effects(jaxpr):
        return with_outputs(jax.lax.platform_dependent(cpu=lambda: outputs(True), default=lambda: outputs(False)))
    return with_outputs(outputs(platform_of((arrays, jaxpr.consts) if eager else ()) == "cpu"))


def run_rewritten(function: Callable[[], Any], dtype: np.dtype | None = None) -> Any:
    """The result of a function that closes over its operands."""
    return _call_rewritten(dtype, lambda _: function(), None)


class _Flattened(Exception):
    pass


@jax.tree_util.register_pytree_node_class
class _Probe:
    """JAX does not tell which arguments are static, but it hashes those and flattens the rest. This allows neither."""

    __hash__ = None  # type: ignore[assignment]

    def tree_flatten(self) -> NoReturn:
        raise _Flattened

    @classmethod
    def tree_unflatten(cls, *parts: Any) -> "_Probe":
        return cls()


def _is_static(jitted: Any, args: Sequence[Any], kwargs: Any, index: int) -> bool:
    try:
        jitted.trace(*args[:index], _Probe(), *args[index + 1 :], **kwargs)
    except (TypeError, ValueError):
        return True
    except _Flattened:
        pass
    return False


def _jitted_again(jitted: Any, dtype: np.dtype | None) -> Callable[..., Any]:
    """Shardings keep their meaning in a nested jit. Static arguments and donation do not."""
    forms: dict[Any, Any] = {}

    def new_form(args: Sequence[Any], kwargs: Any) -> Any:
        dynamic, named = jitted.trace(*args, **kwargs).args_info
        static = [i for i in range(len(args)) if len(dynamic) < len(args) and _is_static(jitted, args, kwargs, i)]
        positions = [index for index in range(len(args)) if index not in static]

        def donates(info: Any) -> bool:
            return any(leaf.donated for leaf in jax.tree.leaves(info))

        def accelerated(*args: Any, **kwargs: Any) -> Any:
            return run_rewritten(lambda: jitted(*args, **kwargs), dtype)

        return jax.jit(
            accelerated,
            static_argnums=static,
            static_argnames=[name for name in kwargs if name not in named],
            donate_argnums=[index for index, info in zip(positions, dynamic, strict=True) if donates(info)],
            donate_argnames=[name for name, info in named.items() if donates(info)],
        )

    def form_for(args: Sequence[Any], kwargs: Any) -> Any:
        # Whether an argument is donated does not show while it is None.
        if (key := (*kwargs, *(one is None for one in (*args, *kwargs.values())))) not in forms:
            forms[key] = new_form(args, kwargs)
        return forms[key]

    def method(name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: getattr(form_for(args, kwargs), name)(*args, **kwargs)

    function = method("__call__")
    vars(function).update({name: method(name) for name in ("lower", "trace", "eval_shape")})
    return function


def accelerate(fn: Function, *, dtype: DTypeLike | None = None) -> Function:
    """The same function, with the layers that it computes on the kernels, whoever wrote them. Also a decorator.

    It finds attention, recurrent cells, linear recurrences, dense layers, convolutions, pools, norms and dropout's
    random bits, and leaves the rest as it is. Results and derivatives are `fn`'s, up to rounding. `explain` shows what
    was found, and why the rest was not. Each call runs `fn`'s Python again, so put `jit` round it for speed.

    Args:
        fn: A function that `jit` could trace, or an nnx model. It gains most if it is the loss, inside `grad`.
            Arguments and results that are not arrays pass through. An nnx model that is passed in is updated.
        dtype: `jnp.bfloat16` computes float32 products and convolutions in bfloat16 with float32 sums, unless they ask
            for `Precision.HIGHEST`. Every array keeps its type.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function or a callable model, got {type(fn).__name__}")
    narrow = narrow_type(dtype)

    def accelerated(*args: Any, **kwargs: Any) -> Any:
        return call_with_models(functools.partial(_call_rewritten, narrow), fn, args, kwargs)

    function = _jitted_again(fn, narrow) if isinstance(fn, JITTED) else accelerated
    return functools.update_wrapper(function, fn, updated=())  # type: ignore[return-value]
