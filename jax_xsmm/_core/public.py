"""How functions and classes show themselves to users."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

Implementation = TypeVar("Implementation")
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def public_function(
    spec: Callable[Concatenate[Implementation, Parameters], Result], implementation: Implementation
) -> Callable[Parameters, Result]:
    """`spec` with its first argument given: one signature serves an operation and its twin in `jx.reference`."""

    @functools.wraps(spec)
    def function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return spec(implementation, *args, **kwargs)

    signature = inspect.signature(spec)
    vars(function)["__signature__"] = signature.replace(parameters=list(signature.parameters.values())[1:])
    return function


def publish(name: str) -> None:
    """Makes a module the home of its public names, so that pickles and `help` name nothing that may move."""
    module = sys.modules[name]
    for value in filter(callable, map(vars(module).get, module.__all__)):
        value.__module__ = name
