"""`accelerate`: traces a function, and runs what it computes with the patterns' replacements."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_xsmm._core import arguments
from jax_xsmm._rewrite import patterns  # noqa: F401 (they register themselves)
from jax_xsmm._rewrite.arguments import Packed, Static, call_purely, call_through
from jax_xsmm._rewrite.graph import Graph
from jax_xsmm._rewrite.interpreter import ACCELERATED, Rewriter

Function = TypeVar("Function", bound=Callable[..., Any])

_JITTED = type(jax.jit(abs))


def _run(jaxpr: Any, arrays: Sequence[Any], dtype: np.dtype | None) -> list[Any]:
    with jax.named_scope(ACCELERATED):
        return Rewriter(dtype, jax.default_backend() == "cpu").run(Graph.of(jaxpr), arrays)


def run_rewritten(layer: Callable[[], jax.Array]) -> jax.Array:
    """The result of a function that closes over its operands, and is traced anew each time."""
    (result,) = _run(jax.make_jaxpr(layer)(), [], None)
    return result


def _rewritten(fn: Callable[..., Any], dtype: np.dtype | None) -> Callable[..., Any]:
    def accelerated(packed: Packed) -> Packed:
        jaxpr, shapes = jax.make_jaxpr(lambda packed: call_purely(packed), return_shape=True)(packed)
        return Packed(_run(jaxpr, packed.arrays, dtype), shapes.tree, shapes.others)

    pure = jax.jit(accelerated)
    return lambda *args, **kwargs: call_through(pure, fn, args, kwargs)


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


def _jitted_again(jitted: Any, inner: Callable[..., Any]) -> Callable[..., Any]:
    """Shardings keep their meaning in a nested jit. Static arguments and donation do not."""
    forms: dict[Any, Any] = {}

    def new_form(args: Sequence[Any], kwargs: Any) -> Any:
        dynamic, named = jitted.trace(*args, **kwargs).args_info
        static = [i for i in range(len(args)) if len(dynamic) < len(args) and _is_static(jitted, args, kwargs, i)]
        positions = [index for index in range(len(args)) if index not in static]

        def donates(info: Any) -> bool:
            return any(leaf.donated for leaf in jax.tree.leaves(info))

        def accelerated(*args: Any, **kwargs: Any) -> Any:
            return inner(
                *(Static(one) if index in static else one for index, one in enumerate(args)),
                **{name: one if name in named else Static(one) for name, one in kwargs.items()},
            )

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

    It finds recurrent cells in any `scan`, dense layers, convolutions, pools, norms and dropout's random bits, and
    leaves the rest as it is. Results and derivatives are `fn`'s, up to rounding. `explain` shows what was found, and
    why the rest was not.

    Args:
        fn: A function that `jit` could trace, or an nnx model. It gains most if it is the loss, inside `grad`.
            Arguments and results that are not arrays pass through. An nnx model that is passed in is updated.
        dtype: `jnp.bfloat16` computes float32 products and convolutions in bfloat16 with float32 sums, unless they ask
            for `Precision.HIGHEST`. Every array keeps its type.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function or a callable model, got {type(fn).__name__}")
    narrow = None if dtype is None else arguments.any_type("dtype", dtype)
    if narrow is not None and narrow not in arguments.NATIVE_FLOATS:
        raise TypeError(f"dtype must be bfloat16, float32 or None; got {narrow}")
    function = _rewritten(fn, None if narrow == arguments.FLOAT32 else narrow)
    if isinstance(fn, _JITTED):
        function = _jitted_again(fn, function)
    return functools.update_wrapper(function, fn, updated=())  # type: ignore[return-value]
