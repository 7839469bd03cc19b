"""What takes the place of JAX's transformations. Each is JAX's own wherever the switch does not apply."""

import functools
import inspect
import operator
import sys
import types
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import jax

from jax_xsmm._core.placement import platform_of
from jax_xsmm._rewrite.entry.arguments import is_tracer
from jax_xsmm._rewrite.entry.nnx_models import in_this_trace
from jax_xsmm._rewrite.entry.switch import internals, programs
from jax_xsmm._rewrite.entry.switch.internals import RUNS_NOW, Fate, fate
from jax_xsmm._rewrite.entry.switch.programs import Settings

Function = Callable[..., Any]
Same = TypeVar("Same", bound=Function)

_JIT = jax.jit


def _unseen(function: Same) -> Same:
    """Keeps the switch's frames out of the tracebacks of a user's errors."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = _without_own_frames(error.__traceback__)
            raise

    return call  # type: ignore[return-value]


def _without_own_frames(link: types.TracebackType | None) -> types.TracebackType | None:
    while link and Path(link.tb_frame.f_code.co_filename).parent == Path(__file__).parent:
        link = link.tb_next
    return link


def _pickled_as(value: Any) -> Any:
    """So that a pickle opens without jax_xsmm."""
    return operator.getitem, ([value], 0)


def _is_called_by_us() -> bool:
    """The operations' own rules use JAX's transformations too."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith("jax_xsmm.")


def _argument(args: Any, kwargs: Any, position: int, name: str, default: Any = None) -> Any:
    return args[position] if position < len(args) else kwargs.get(name, default)


def _replaced(args: Any, kwargs: Any, position: int, name: str, value: Any) -> tuple[Any, Any]:
    if position < len(args):
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, kwargs | {name: value}


def _fresh(argument: Any) -> Any:
    """New containers for one that JAX has just rebuilt, so that a second run finds it as the first did."""
    tree: Any
    leaves, tree = jax.tree.flatten(argument)
    is_dynamic = all(map(is_tracer, leaves)) and (leaves or not isinstance(argument, Hashable))
    return tree.unflatten(leaves) if is_dynamic else argument


class _Program:
    """A function, as a program. JAX keys its caches by it, so it lives as long as the function, and compares alike."""

    _all: ClassVar[dict[int, dict[Settings, "_Program"]]] = {}

    def __init__(self, function: Function, settings: Settings) -> None:
        self._reference, self._settings, self._hash = weakref.ref(function), settings, hash(function)
        self.__name__ = programs.name_of(function)

    @classmethod
    def of(cls, function: Function, settings: Settings) -> Function:
        try:
            program = cls(function, settings)
        except TypeError:  # It has no hash or takes no weak reference, which JAX will say if it minds.
            return function
        if id(function) not in cls._all:
            weakref.finalize(function, cls._all.pop, id(function), None)
        return cls._all.setdefault(id(function), {}).setdefault(settings, program)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Program) and (self._reference, self._settings) == (other._reference, other._settings)

    @property
    def __wrapped__(self) -> Any:
        return self._reference()

    @_unseen
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self.__wrapped__
        stock = functools.partial(function, *args, **kwargs)
        if fate() is not Fate.STAGED:  # Under `disable_jit`, or when `debug_nans` runs it again.
            return stock()

        def call() -> Any:
            return function(*map(_fresh, args), **{name: _fresh(value) for name, value in kwargs.items()})

        return programs.run_program(programs.title_of(function), self._settings, call, stock, [*args, *kwargs.values()])


class _Staged:
    """What `jit` or `pmap` gives. Called from plain Python, it is the program. Inside any trace it is JAX's own."""

    __slots__ = "_stock", "_function", "_stage", "_options", "_programs", "__dict__", "__weakref__"

    def __init__(self, function: Function, stage: Callable[[Function], Any], options: dict[str, Any]) -> None:
        self._stock, self._function, self._stage, self._options = stage(function), function, stage, options
        self._programs: dict[Settings, Any] = {}
        vars(self).update(vars(self._stock))
        vars(self).pop("lower", None)  # `pmap` keeps its own there.

    def _chosen(self) -> Any:
        if (settings := programs.enabled) is None or fate() not in RUNS_NOW:
            return self._stock
        if settings not in self._programs:
            self._programs[settings] = self._stage(_Program.of(self._function, settings))
        return self._programs[settings]

    def _chosen_for(self, args: Any, kwargs: Any) -> Any:
        """JAX reuses a trace on any device, so each call must look where its arguments are."""
        if (chosen := self._chosen()) is self._stock:
            return chosen
        backend = self._options.get("backend")
        platform = getattr(backend, "platform", backend) or platform_of(self._options, *args, *kwargs.values())
        return chosen if platform == "cpu" else self._stock

    @_unseen
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._chosen_for(args, kwargs)(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._chosen_for(args, kwargs).lower(*args, **kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._stock if internals.is_exporting() else self._chosen_for(args, kwargs)).trace(*args, **kwargs)

    def clear_cache(self) -> None:
        for staged in self._stock, *self._programs.values():
            staged.clear_cache()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._chosen(), name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._stock)

    def __repr__(self) -> str:
        return repr(self._stock)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__qualname__ if inspect.isfunction(self._stock) else _pickled_as(self._stock)

    def __copy__(self) -> "_Staged":
        return self

    def __deepcopy__(self, memo: Any) -> "_Staged":
        return self


def staging(transformation: Function) -> Function:
    """For `jit` and `pmap`."""

    @_unseen
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if programs.enabled is None:
            return transformation(*args, **kwargs)
        if (function := _argument(args, kwargs, 0, "fun")) is None:
            transformation(*args, **kwargs)  # As a decorator with options, unless this raises.
            return functools.partial(stand_in, **kwargs)

        def stage(function: Function) -> Any:
            own, named = _replaced(args, kwargs, 0, "fun", function)
            return transformation(*own, **named)

        return _Staged(function, stage, {name: value for name, value in kwargs.items() if name != "fun"})

    return stand_in


class _Loss:
    """A function that is about to be differentiated. Inside a program it is rewritten first."""

    __slots__ = "_function", "_varied", "__dict__", "__weakref__"

    def __init__(self, function: Function, varied: Any) -> None:
        self._function, self._varied = function, varied
        functools.update_wrapper(self, function)

    @_unseen
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not programs.is_in_program():
            return self._function(*args, **kwargs)
        # JAX has just rebuilt these arguments. The others are the caller's own objects.
        varied = {index % len(args) for index in self._varied}

        def call() -> Any:
            return self._function(*(in_this_trace(one) if i in varied else one for i, one in enumerate(args)), **kwargs)

        return programs.run_loss(call)

    def __repr__(self) -> str:
        return repr(self._function)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _pickled_as(self._function)


def differentiating(transformation: Function) -> Function:
    """For `grad` and its kin. Forward mode is left out, as its derivatives gain nothing on the kernels."""
    takes_primals = "primals" in inspect.signature(transformation).parameters

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        function = _argument(args, kwargs, 0, "fun")
        if callable(function) and not inspect.isgeneratorfunction(function) and not _is_called_by_us():
            argnums = range(len(args) - 1) if takes_primals else _argument(args, kwargs, 1, "argnums", 0)
            loss = _Loss(function, argnums if hasattr(argnums, "__len__") else [argnums])
            args, kwargs = _replaced(args, kwargs, 0, "fun", loss)
        return transformation(*args, **kwargs)

    return stand_in


def looping(loop: Function, body: tuple[int, str]) -> Function:
    """For a loop that plain Python calls, with the position and the name of its body.

    Under an eager `grad`, which costs far more than tracing it once more, the loop is a program. Otherwise its body is,
    whose trace JAX keeps.
    """

    @_unseen
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        settings, now = programs.enabled, fate()
        is_compiled_now = now in RUNS_NOW and not jax.config.jax_disable_jit  # type: ignore[attr-defined]
        if settings is None or not is_compiled_now or platform_of(*args, *kwargs.values()) != "cpu":
            return loop(*args, **kwargs)
        if now is Fate.DIFFERENTIATED:
            call = functools.partial(loop, *args, **kwargs)
            return programs.run_program(loop.__name__, settings, call, call)
        if callable(function := _argument(args, kwargs, *body)):
            args, kwargs = _replaced(args, kwargs, *body, _Program.of(function, settings))
        return loop(*args, **kwargs)

    return stand_in


def convolving(convolve: Function) -> Function:
    """Under an eager `grad` a convolution is a program of its own, as XLA's gradients of it are slow."""

    def convolution(lhs: Any, rhs: Any, structure: Any, options: tuple[Any, ...]) -> Any:
        args, kwargs = structure.unflatten(options)
        return convolve(lhs, rhs, *args, **kwargs)

    staged = _Staged(convolution, functools.partial(_JIT, static_argnums=(2, 3)), {})

    @_unseen
    def stand_in(lhs: Any, rhs: Any, *args: Any, **kwargs: Any) -> Any:
        if programs.enabled is not None and fate() is Fate.DIFFERENTIATED:
            options, structure = jax.tree.flatten((args, kwargs))
            if all(isinstance(option, Hashable) and not isinstance(option, jax.Array) for option in options):
                return staged(lhs, rhs, structure, tuple(options))
        return convolve(lhs, rhs, *args, **kwargs)

    return stand_in


def calling_rules(call: Function) -> Function:
    """For the `__call__` of `custom_jvp` and `custom_vjp`. JAX's own functions and ours keep no state in Python."""

    @_unseen
    def stand_in(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if programs.is_right_in_loss():
            module = getattr(self.fun, "__module__", None) or ""
            is_custom_gradient = module == call.__module__  # JAX makes it, round a user's function.
            if is_custom_gradient or not module.startswith(("jax.", "jax_xsmm.")):
                return programs.run_custom_function(programs.name_of(self.fun), lambda: call(self, *args, **kwargs))
        return call(self, *args, **kwargs)

    return stand_in


def inspecting(make_jaxpr: Function) -> Function:
    """A program that asks for a jaxpr may interpret it in its own way, and so must find JAX's primitives there."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        trace = make_jaxpr(*args, **kwargs)
        if not programs.is_in_program() or _is_called_by_us():
            return trace

        @functools.wraps(trace)
        def outside(*args: Any, **kwargs: Any) -> Any:
            with programs.outside_programs():
                return trace(*args, **kwargs)

        return outside

    return stand_in
