"""Puts the stand-ins in the place of JAX's functions, and takes them out again."""

import functools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.typing import DTypeLike

from jax_xsmm._rewrite.entry.accelerate import narrow_type
from jax_xsmm._rewrite.entry.switch import internals, programs
from jax_xsmm._rewrite.entry.switch.stand_ins import (
    Function,
    calling_rules,
    convolving,
    differentiating,
    inspecting,
    looping,
    staging,
)

_STAND_INS: dict[types.ModuleType, dict[str, Callable[[Function], Function]]] = {
    jax: {
        **dict.fromkeys(("jit", "pmap"), staging),
        **dict.fromkeys(
            ("grad", "value_and_grad", "vjp", "linearize", "jacrev", "jacobian", "hessian"), differentiating
        ),
        "make_jaxpr": inspecting,
    },
    jax.lax: {
        "scan": functools.partial(looping, body=(0, "f")),
        "map": functools.partial(looping, body=(0, "f")),
        "while_loop": functools.partial(looping, body=(1, "body_fun")),
        "fori_loop": functools.partial(looping, body=(2, "body_fun")),
        "conv_general_dilated": convolving,
    },
}

_installed: list[tuple[Function, Function]] = []  # Each of JAX's functions, and its stand-in.
_CALLS = {kind: kind.__call__ for kind in (jax.custom_jvp, jax.custom_vjp)}


def _rename(pairs: Iterable[tuple[Any, Any]]) -> None:
    """In every module, as `from jax import grad` copies the name. JAX's inner ones keep theirs."""
    new = {id(old): one for old, one in pairs}
    for name, module in list(sys.modules.items()):
        # Looking into a module of another type may load it.
        if type(module) is types.ModuleType and (module in _STAND_INS or not name.startswith("jax.")):
            vars(module).update({key: new[id(value)] for key, value in list(vars(module).items()) if id(value) in new})


def enable(*, dtype: DTypeLike | None = None) -> None:
    """From here on, the programs that this process jits or differentiates are accelerated. Results are `accelerate`'s.

    It replaces `jax.jit`, `jax.grad` and their kin, so call it before anything is jitted: what was jitted earlier stays
    as it is. A program that cannot be rewritten runs as stock JAX, with one warning. `python -m jax_xsmm script.py`
    does the same with no edit to the script.

    Args:
        dtype: As for `accelerate`. Calling `enable` again changes it.
    """
    settings = programs.Settings(narrow_type(dtype))
    if not _installed:
        internals.check()
        for module, makers in _STAND_INS.items():
            for name, make in makers.items():
                stand_in = functools.update_wrapper(make(original := getattr(module, name)), original)
                stand_in.__module__ = module.__name__  # Where `pickle` finds it.
                _installed.append((original, stand_in))
        _rename(_installed)
        for kind, call in _CALLS.items():
            kind.__call__ = calling_rules(call)  # type: ignore[method-assign]
    programs.enabled = settings


def disable() -> None:
    """Undoes `enable`. Functions that were jitted in between run as stock JAX too."""
    programs.enabled = None
    _rename((stand_in, original) for original, stand_in in _installed)
    _installed.clear()
    for kind, call in _CALLS.items():
        kind.__call__ = call  # type: ignore[method-assign]
