"""How functions and classes show themselves to users."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def public_function(method: Function) -> Function:
    """A bound method as a plain function. Editors follow a method's signature, but not that of a `partial`."""

    @functools.wraps(method)
    def function(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    function.__qualname__ = function.__name__
    return function  # type: ignore[return-value]


def publish(name: str) -> None:
    """Makes a module the home of its public names, so that pickles and `help` name nothing that may move."""
    module = sys.modules[name]
    for value in filter(callable, map(vars(module).get, module.__all__)):
        value.__module__ = name
