"""What the layers need to know of a linen module."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jax_xsmm._core.activations import Activation

Stock = Callable[..., Any]  # Flax's own __call__, bound to the module.


def parameter_type(module: Any, name: str, used: bool = True) -> Any:
    """Found without creating the parameter, which Flax must do if the layer is left to it."""
    if not used:
        return None
    stored = jax.tree.leaves(module.get_variable("params", name))
    return jnp.result_type(stored[0]) if stored else module.param_dtype


def reason_to_change_variables(module: Any, *parameters: str) -> str | None:
    """Variables cannot be made or changed in the trace that `accelerate`'s patterns read."""
    if module.is_initializing() or not all(module.has_variable("params", name) for name in parameters):
        return "it is being initialised"
    return None if type(module).param is nn.Module.param else "its param method is custom"


def unwrapped(method: Any) -> Stock:
    """A bound method without linen's wrapper, which would show interceptors and captures a second call."""
    return functools.partial(inspect.unwrap(method.__func__), method.__self__)


def fused_activation(module: Any, ours: type) -> Activation:
    for kind in type(module).__mro__ if module.activation else ():
        overrides = kind is not ours and "__call__" in vars(kind)
        if overrides and "activation" in {*vars(kind), *inspect.get_annotations(kind)}:
            raise TypeError(f"{kind.__name__} must rename its field `activation`, which super().__call__ applies too")
    return module.activation
